#pragma once

#include <optional>

#include "sim/formats/traced_passes.hpp"
#include "sim/job/draft.hpp"

namespace stepcast {

/// A job whose model is a list of tensors with a trace's forward and backward times.
struct TimedJob {
  TracedPasses passes;
  Value file;
  std::size_t tensors = 0;
  std::optional<double> predicted_seconds;  ///< Where the job names a cluster.
};

/// `draft` describes the traced job, and may lack any part of it.
TimedJob timed_job(JobDraft draft, const TracedRun& run, Notes& notes);

/// How many times as long a pass of unknown kernels takes, on any GPU, while collectives hold this part of its SMs.
/// With 0, they hold what one of NCCL's usually does.
double slowdown_of_a_pass(double held_sm_share);

}  // namespace stepcast
