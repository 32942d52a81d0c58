#pragma once

#include <string>
#include <vector>

#include "sim/base/notes.hpp"
#include "sim/cluster/cluster.hpp"
#include "sim/engine/prediction.hpp"
#include "sim/job/job.hpp"
#include "sim/plan/memory.hpp"

namespace stepcast {

/// Who is late, what limits the traffic and what blocks kernels, where these matter.
std::vector<std::string> reasons_of(const StepPrediction& prediction);

/// Where CUDA_DEVICE_MAX_CONNECTIONS is 1 and nothing needs that, says what it costs.
void warn_of_single_queue(const Job& job, const Cluster& cluster, Notes& notes);
/// Warns of too little memory, of collectives that hold every SM and of a single hardware queue that nothing needs.
void add_step_warnings(const Job& job, const Cluster& cluster, const StepPrediction& prediction,
                       const MemoryReport& memory, Notes& notes);

}  // namespace stepcast
