#include "sim/optimizers/fsdp/fsdp.hpp"
#include "sim/optimizers/kinds.hpp"

namespace stepcast {
namespace {

using namespace fields;
using namespace rules;

std::vector<JobKey> own_keys() {
  return {grad_sync_dtype_key(option<&FsdpOptions::grad_sync_dtype>),
          {"sharding_strategy", choice(option<&FsdpOptions::sharding_strategy>, {"full", "grad", "hybrid"}),
           "grad keeps weights gathered; hybrid shards within nodes"}};
}

/// The one published recipe behind this pairing is llm-foundry's for MPT, which sets `attn_impl: triton`.
void own_defaults(Job& job, const JobDraft& draft, Notes& notes) {
  Training& training = job.training;
  if (training.software != Software::pytorch || !job.model.is_transformer()) return;
  if (draft.find("training.attention_kernel") || !training.flash_attention) return;
  training.attention_kernel = AttentionKernel::triton;
  notes.assumptions.emplace_back(
      "training.attention_kernel is triton, as in llm-foundry's FSDP recipes of 2023; newer trainers use flash2 or "
      "cudnn");
}

Verdict check(const Job& job, int /*gpus_per_node*/) {
  if (job.parallel.pp > 1) {
    return broken({"parallel.pp"}, "parallel.pp is {}, but optimizer.kind=fsdp excludes pipelines; set it to 1",
                  job.parallel.pp);
  }
  if (job.training.precision == Precision::fp8) {
    return broken({"training.precision"}, "training.precision is fp8, which optimizer.kind=fsdp excludes; use bf16");
  }
  if (job.parallel.tp_overlap) {
    return broken({"parallel.tp_overlap"}, "optimizer.kind=fsdp excludes parallel.tp_overlap; switch that off");
  }
  if (job.optimizer.as<FsdpOptions>().sharding_strategy == ShardingStrategy::hybrid && job.parallel.tp > 1) {
    return broken({"optimizer.sharding_strategy"},
                  "optimizer.sharding_strategy is hybrid, which needs parallel.tp=1; use full or grad");
  }
  return {};
}

std::vector<Axis> axes(const Job& /*job*/, int /*gpus_per_node*/) {
  return {{.key = "optimizer.sharding_strategy", .values = {"full", "grad", "hybrid"}, .changes_shards = true}};
}

}  // namespace

const OptimizerDescriptor& fsdp_kind() {
  static const OptimizerDescriptor kind{
      .name = "fsdp",
      .options = AnyOptions(FsdpOptions{}),
      .keys = joined(moment_keys(), own_keys()),
      .shards_weights = true,
      .fill_defaults = own_defaults,
      .check = check,
      .plan = plan_fsdp,
      .axes = axes,
      .arithmetic_axes = [](const Job& job) { return std::vector{gradient_type_axis(job.training.model_type())}; },
  };
  return kind;
}

}  // namespace stepcast
