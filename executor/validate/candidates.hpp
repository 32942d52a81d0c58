#pragma once

#include <functional>
#include <string>
#include <vector>

#include "executor/network/network.hpp"
#include "sim/cluster/cluster.hpp"
#include "sim/job/job.hpp"
#include "tuner/tuner.hpp"

namespace stepcast::executor {

struct Contender {
  std::string role;  ///< "baseline", "winner", "runner-up" or "poor".
  Job job;
};

/// NCCL reads its environment once, so the settings that one process measures must all keep the user's `env`.
TuneOptions with_fixed_environment(TuneOptions options);

/// After `tuning`: the user's job, and then up to `fastest` others in the order predicted, which meet no new
/// upstream defect. `with_poor` adds one that is predicted to be much slower, if there is one. None of the others can
/// hang, or lacks the tuner's margin of memory.
std::vector<Contender> choose_contenders(Tuner& tuner, const Tuning& tuning, const Cluster& cluster, int fastest,
                                         bool with_poor);

/// Rank 0 alone runs `choose`, and every rank gets its contenders, which are variations of `job`.
std::vector<Contender> shared_contenders(Network& network, const Job& job,
                                         const std::function<std::vector<Contender>()>& choose);

}  // namespace stepcast::executor
