#pragma once

#include "sim/job/job.hpp"
#include "sim/model/work.hpp"

namespace stepcast {

/// What a listed kernel has to do under a job's precision.
Work work_of(const ListedKernel& kernel, const Training& training);

/// Its floating-point operations as model FLOPs count them: those of products and of unmasked attention, without
/// attention's recomputed scores.
double model_flops_of(const ListedKernel& kernel);

}  // namespace stepcast
