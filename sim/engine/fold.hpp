#pragma once

#include <vector>

#include "sim/engine/route.hpp"
#include "sim/engine/traffic_graph.hpp"

namespace stepcast::engine {

inline constexpr int no_group = -1;

/// The ranks, groups and links of a step, with those that behave alike taken as one.
struct Fold {
  struct Ranks {
    int program = 0;
    int first_rank = 0;
    int rank_count = 0;
    double slowdown = 1;
    // By route.
    std::vector<int> groups;           ///< Its collectives' group, or the one in which it sends.
    std::vector<int> incoming_groups;  ///< The one in which it receives.
    double delay_seconds = 0;          ///< Of its last transfer.

    int group_on(int route, bool receives) const { return (receives ? incoming_groups : groups)[route]; }
  };

  struct Group {
    RouteCost cost;
    int place = 0;             ///< Among the groups of its route.
    std::vector<int> members;  ///< Classes of ranks, each once.
    bool joins_stages = false;
    /// Its members are all of one class, and no group without that class loads its links.
    bool secluded = false;
    // Both in seconds of the link's time for each byte.
    std::vector<LinkShare> loads;      ///< What all the groups of this class put on one link of each class.
    std::vector<LinkShare> own_loads;  ///< What one group puts on its links.
  };

  std::vector<Ranks> classes;  ///< By their first ranks.
  std::vector<Group> groups;
  std::vector<int> group_counts;  ///< By route.
  std::vector<LinkId> links;      ///< The lowest of each class.
};

/// With `all_ranks`, nothing is taken as one.
Fold fold_ranks(const Cluster& cluster, const Environment& env, const TrafficPattern& pattern, bool all_ranks);

}  // namespace stepcast::engine
