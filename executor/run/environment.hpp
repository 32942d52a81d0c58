#pragma once

#include "sim/job/draft.hpp"

namespace stepcast::executor {

/// Makes the process's environment and the draft's `env` agree. What the draft states replaces the process's value,
/// with a warning in the draft's notes; what only the process has enters the draft. It also asks NCCL to start the
/// collectives of different communicators in the order issued.
///
/// CUDA and NCCL read their variables once, so call it before either starts, which MPI_Init may cause.
void apply_environment(JobDraft& draft);

}  // namespace stepcast::executor
