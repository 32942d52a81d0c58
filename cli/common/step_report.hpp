#pragma once

#include <string>
#include <vector>

#include "sim/base/notes.hpp"
#include "sim/base/value.hpp"
#include "sim/cluster/cluster.hpp"
#include "sim/engine/prediction.hpp"
#include "sim/job/job.hpp"
#include "sim/plan/memory.hpp"

namespace stepcast::cli {

template <class Items, class Convert>
Value list_of(const Items& items, Convert convert) {
  Value::List list;
  for (const auto& item : items) list.emplace_back(convert(item));
  return list;
}

Value breakdown_json(const Breakdown& breakdown);
/// Null where what is counted fits, but the activations are not known.
Value fit_json(bool fits, bool counts_activations);
Value memory_json(const MemoryReport& memory);

/// The lines that take any time, with their shares.
void print_breakdown(const Breakdown& breakdown);
/// Who is late, what limits the traffic and what blocks kernels, where these matter.
std::vector<std::string> reasons_of(const StepPrediction& prediction);
void print_reasons(const StepPrediction& prediction);
void print_memory(const MemoryReport& memory, const Job& job);

/// Where CUDA_DEVICE_MAX_CONNECTIONS is 1 and nothing needs that, says what it costs.
void warn_of_single_queue(const Job& job, const Cluster& cluster, Notes& notes);
/// Warns of too little memory, of collectives that hold every SM and of a single hardware queue that nothing needs.
void add_step_warnings(const Job& job, const Cluster& cluster, const StepPrediction& prediction,
                       const MemoryReport& memory, Notes& notes);

}  // namespace stepcast::cli
