#pragma once

#include "sim/base/notes.hpp"
#include "sim/job/draft.hpp"
#include "sim/job/job.hpp"
#include "sim/plan/plan.hpp"

namespace stepcast::executor {

/// Where an automatic loss scale starts, as in PyTorch's GradScaler, and its window, as in Megatron-LM.
inline constexpr double first_automatic_loss_scale = 65536;
inline constexpr int automatic_loss_scale_window = 1000;

/// A job as the executor runs it.
struct LocalJob {
  Job job;
  Plan plan;
  Notes notes;
  bool automatic_loss_scale = false;  ///< The job is in fp16 and states none.
};

/// Plans the job for `ranks` ranks under the `native` profile. A job for another number of GPUs is rescaled, with a
/// warning: each group takes its greatest common divisor with the ranks that it must divide, and a rank keeps its
/// number of micro-batches. `ranks_per_node` counts only where the job names no cluster.
LocalJob plan_locally(JobDraft draft, int ranks, int ranks_per_node);

}  // namespace stepcast::executor
