#pragma once

#include <functional>

#include "sim/plan/builder/builder.hpp"

namespace stepcast {

/// Where an optimizer acts within the forward and backward passes. Any hook may be empty.
struct ScheduleHooks {
  std::function<void(int tensor)> before_weight;   ///< At its first use in the step.
  std::function<void(int tensor)> after_gradient;  ///< Once it is final.
  std::function<void(const Pass&)> before_pass;
  std::function<void(const Pass&)> after_pass;
  bool every_micro_batch = false;  ///< Calls the first two at every mark instead.
};

/// Issues the stage's whole schedule, cut only where a hook adds operations.
void issue_schedule(ProgramBuilder& builder, const ScheduleHooks& hooks);

}  // namespace stepcast
