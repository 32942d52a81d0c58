#pragma once

#include <vector>

#include "sim/plan/optimizers/apex_layout.hpp"

namespace stepcast {

/// The gradient reductions of Apex's Adam that the main stream has not waited for.
struct RunningReductions {
  std::vector<EventId> ends;  ///< In the order issued, in which they also end.
  std::vector<int> buckets;

  /// Makes the main stream wait for all of them, and frees their buckets' temporary buffers.
  void finish(ProgramBuilder& builder, ApexLayout& layout) {
    if (!ends.empty()) builder.wait(main_stream, ends.back());
    for (const int bucket : buckets) layout.release_gradients(bucket);
    ends.clear();
    buckets.clear();
  }
};

}  // namespace stepcast
