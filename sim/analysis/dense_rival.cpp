#include "sim/analysis/dense_rival.hpp"

#include <algorithm>

#include "sim/base/units.hpp"
#include "sim/engine/simulator.hpp"
#include "sim/plan/planner.hpp"
#include "sim/plan/sparse/schemes.hpp"

namespace stepcast {
namespace {

constexpr std::int64_t ddp_bucket_bytes = 25 * mebibyte;

/// The dense scheme itself always sends fp32, so this plan is only for pricing.
Plan plan_in_model_type(const Job& job, const Cluster& cluster) {
  Plan plan = make_plan(job, cluster.gpus_per_node());
  for (Program& program : plan.programs) {
    for (StepVariant& variant : program.variants) {
      for (Operation& operation : variant.operations) {
        auto* call = std::get_if<Collective>(&operation.body);
        if (call != nullptr && operation.purpose == Purpose::gradient_sync) call->type = job.training.model_type();
      }
    }
  }
  return plan;
}

}  // namespace

double dense_step_seconds(Job job, const Cluster& cluster) {
  job.optimizer.as<SparseOptions>().scheme = SparseScheme::dense;
  Simulator simulator(job, cluster);
  const double in_own_groups = simulator.predict(plan_in_model_type(job, cluster)).seconds;
  job.optimizer.as<SparseOptions>().merge_elements = ddp_bucket_bytes / bytes_of(job.training.model_type());
  return std::min(in_own_groups, simulator.predict(plan_in_model_type(job, cluster)).seconds);
}

}  // namespace stepcast
