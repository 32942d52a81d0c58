#pragma once

#include "sim/base/dtype.hpp"
#include "sim/job/draft.hpp"

namespace stepcast::executor {

/// The type of the weights under the draft's `training.precision`.
DType stated_weight_type(const JobDraft& draft);

/// Makes the job keep and gather weights in `type`. Settings that would round fp32 weights, or that were chosen for
/// another type, give way, each with a warning.
void fit_to_weight_type(JobDraft& draft, DType type);

}  // namespace stepcast::executor
