#pragma once

#include <memory>

#include "sim/job/job.hpp"
#include "sim/plan/plan.hpp"

namespace stepcast {

/// The step of a valid job, around a workload that `build_workload` made for it or for a job that differs only in
/// the optimizer's tuning. Settings that do not suit `gpus_per_node` are an InputError.
Plan make_plan(const Job& job, int gpus_per_node, std::shared_ptr<const Workload> workload);
Plan make_plan(const Job& job, int gpus_per_node);
/// The step without its optimizer.
Plan plan_passes_only(const Job& job, int gpus_per_node, std::shared_ptr<const Workload> workload);

/// Appends what the planner assumed and warns of, and a warning for each upstream defect.
void add_plan_notes(const Plan& plan, Notes& notes);

}  // namespace stepcast
