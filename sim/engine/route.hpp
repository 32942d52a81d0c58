#pragma once

#include <vector>

#include "sim/base/collective_op.hpp"
#include "sim/base/rank_group.hpp"

namespace stepcast::engine {

/// One way in which the groups of a shape exchange data: a collective, or sends to the member `peer_step` further on.
struct Route {
  GroupShape shape;
  int max_channels = 0;
  CollectiveOp op = CollectiveOp::all_reduce;
  int peer_step = -1;  ///< -1 for a collective.

  bool is_collective() const { return peer_step < 0; }
  bool operator==(const Route&) const = default;
};

/// The consecutive ranks that run one program.
struct ProgramRanks {
  int first_rank = 0;
  int rank_count = 0;
  int stage = 0;
  std::vector<bool> routes;  ///< Those that it takes part in; of sends, as the sender.

  bool operator==(const ProgramRanks&) const = default;
};

/// Who talks to whom in a step. It is all of a plan that folding depends on.
struct TrafficPattern {
  std::vector<Route> routes;
  std::vector<ProgramRanks> programs;

  bool operator==(const TrafficPattern&) const = default;
};

}  // namespace stepcast::engine
