#pragma once

#include "sim/cluster/cluster.hpp"
#include "sim/job/job.hpp"

namespace stepcast {

/// The step that a sparse job has to beat: the same update after an all-reduce of whole gradients in the model's own
/// type, in the job's groups or in DDP's, whichever is faster.
double dense_step_seconds(Job job, const Cluster& cluster);

}  // namespace stepcast
