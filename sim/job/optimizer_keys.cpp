#include <algorithm>
#include <array>

#include "sim/base/text.hpp"
#include "sim/job/fields.hpp"
#include "sim/job/options.hpp"

namespace stepcast::fields {
namespace {

using enum OptimizerKind;

constexpr int max_pieces = 1024;
constexpr int max_streams = 64;

template <auto Member>
constexpr auto hyper = &at<&Job::optimizer, &Optimizer::hyper, Member>;
template <auto Member>
constexpr auto of_lamb = &at<&Job::optimizer, &Optimizer::lamb, Member>;
template <auto Member>
constexpr auto of_adam = &at<&Job::optimizer, &Optimizer::adam, Member>;
template <auto Member>
constexpr auto of_megatron = &at<&Job::optimizer, &Optimizer::megatron, Member>;

Scope kinds(const std::vector<OptimizerKind>& list) {
  std::vector<std::string> names;
  names.reserve(list.size());
  for (const OptimizerKind kind : list) names.emplace_back(name_of(kind));
  return {[list](const Job& job) { return std::ranges::find(list, job.optimizer.kind) != list.end(); },
          "optimizer.kind " + join(names, ", ")};
}

/// Adds keys that share a scope.
struct Adder {
  std::vector<JobKey>& keys;
  Scope scope;

  void operator()(const char* name, Field field, const char* help) const {
    keys.push_back({std::string("optimizer.") + name, std::move(field), help, scope});
  }
};

/// fp32, fp16 or bf16, also as PyTorch and NeMo spell them.
Field float_type(Place<DType> place) {
  Field field = choice(place, names_up_to(DType::bf16));
  field.read = [plain = field.read](Job& job, Setting setting) {
    constexpr std::array<std::array<std::string_view, 2>, 7> spellings{{{"float32", "fp32"},
                                                                        {"float", "fp32"},
                                                                        {"32", "fp32"},
                                                                        {"float16", "fp16"},
                                                                        {"half", "fp16"},
                                                                        {"16", "fp16"},
                                                                        {"bfloat16", "bf16"}}};
    const std::string word = setting.value.get_if<bool>() ? "" : lower_case(setting.text());
    for (const auto& [theirs, ours] : spellings) {
      if (word == theirs || word == "torch." + std::string(theirs)) setting.value = ours;
    }
    plain(job, setting);
  };
  return field;
}

Field betas() {
  const auto read = [](Job& job, const Setting& setting) {
    const std::vector<Setting> items = setting.items();
    if (items.size() != 2) setting.reject("two numbers, such as [0.9, 0.999]");
    for (std::size_t index = 0; index < items.size(); ++index) {
      const double beta = items[index].number(0, 1);
      if (beta == 1) items[index].reject("below 1");
      job.optimizer.hyper.betas.at(index) = beta;
    }
  };
  const auto write = [](const Job& job) {
    return Value(Value::List{job.optimizer.hyper.betas[0], job.optimizer.hyper.betas[1]});
  };
  return {read, write, R"({"type": "array", "minItems": 2, "maxItems": 2,
                           "items": {"type": "number", "minimum": 0, "exclusiveMaximum": 1}})",
          resetter(hyper<&Hyperparameters::betas>)};
}

Field param_order() {
  const auto read = [](Job& job, const Setting& setting) {
    job.optimizer.lamb.param_order.clear();
    for (const Setting& item : setting.items()) job.optimizer.lamb.param_order.push_back(item.text());
  };
  const auto write = [](const Job& job) {
    return job.optimizer.lamb.param_order.empty() ? Value() : Value(job.optimizer.lamb.param_order);
  };
  return {read, write, R"({"type": "array", "items": {"type": ["string", "integer"]}})",
          resetter(of_lamb<&LambOptions::param_order>)};
}

void add_shared_keys(std::vector<JobKey>& keys) {
  const Adder add{keys};
  add("kind", choice(at<&Job::optimizer, &Optimizer::kind>, names_up_to(none)), "Which optimizer");
  add("lr", number(hyper<&Hyperparameters::lr>, 0, 1e6), "Learning rate");
  add("betas", betas(), "Decay of the two moments");
  add("eps", number(hyper<&Hyperparameters::eps>, 0, 1e6), "Added to the root of the second moment");
  add("weight_decay", number(hyper<&Hyperparameters::weight_decay>, 0, 1e6), "Weight decay");
  add("max_grad_norm", number(hyper<&Hyperparameters::max_grad_norm>, 0, 1e18), "Clipping limit; 0 is off");
  Adder{keys, kinds({lamb, adam, adam_2022, nemo_adam, megatron, ddp, fsdp, sparse})}(
      "bias_correction", flag(hyper<&Hyperparameters::bias_correction>), "Correct the moments' bias");
  Adder{keys, kinds({lamb, adam, nemo_adam, megatron, ddp, fsdp, sparse})}(
      "adam_w_mode", flag(hyper<&Hyperparameters::adam_w_mode>), "Decoupled decay, otherwise L2");
}

void add_lamb_keys(std::vector<JobKey>& keys) {
  using O = LambOptions;
  const Adder add{keys, kinds({lamb})};
  add("grad_averaging", flag(hyper<&Hyperparameters::grad_averaging>), "Weigh the new gradient by 1 - beta1");
  add("use_nvlamb", flag(hyper<&Hyperparameters::use_nvlamb>), "Apply the trust ratio also without decay");
  add("overlap_reductions", flag(of_lamb<&O::overlap_reductions>), "Reduce blocks during the backward pass");
  add("dwu_group_size", integer(of_lamb<&O::dwu_group_size>, -max_ranks, max_ranks),
      "Ranks that share one copy of the state; 0 or less is one node");
  add("dwu_num_blocks", integer(of_lamb<&O::dwu_num_blocks>, 1, max_pieces), "Blocks of the flat buffer");
  add("dwu_num_chunks", integer(of_lamb<&O::dwu_num_chunks>, 1, max_pieces), "Chunks of a block");
  add("dwu_num_rs_pg", integer(of_lamb<&O::dwu_num_rs_pg>, 1, max_streams), "Reduce-scatter communicators");
  add("dwu_num_ar_pg", integer(of_lamb<&O::dwu_num_ar_pg>, 1, max_streams), "All-reduce communicators");
  add("dwu_num_ag_pg", integer(of_lamb<&O::dwu_num_ag_pg>, 0, max_streams),
      "All-gather communicators; 0 reuses others");
  add("full_ar", flag(of_lamb<&O::full_ar>), "One all-reduce over all ranks instead of two steps");
  add("clip_after_ar", flag(of_lamb<&O::clip_after_ar>), "Clip the averaged gradient, not each rank's own");
  add("fused_norm", flag(of_lamb<&O::fused_norm>), "Take the norm inside the flatten kernel");
  add("fuse_scale", flag(of_lamb<&O::fuse_scale>), "Let NCCL apply the clip factor");
  add("e5m2_allgather", flag(of_lamb<&O::e5m2_allgather>), "Gather weights in one byte each");
  add("set_param_views_to_flat_buffer", flag(of_lamb<&O::set_param_views_to_flat_buffer>),
      "Weights alias the gather buffer");
  add("param_order", param_order(), "The order of aliased weights");
  add("skip_allgather", flag(of_lamb<&O::skip_allgather>), "The caller gathers the weights");
  add("nccl_allgather_channels", integer(of_lamb<&O::nccl_allgather_channels>, 0, max_pieces),
      "With full_ar, the channels of the all-gather communicators");
  add("step_supports_amp_scaling", flag(of_lamb<&O::step_supports_amp_scaling>), "The optimizer unscales gradients");
  add("verbose", flag(of_lamb<&O::verbose>), "Apex logs its groups");
}

void add_bucketed_keys(std::vector<JobKey>& keys) {
  using O = AdamOptions;
  const Adder bucketed{keys, kinds({adam, adam_2022, nemo_adam, ddp})};
  bucketed("bucket_cap_mb", positive(of_adam<&O::bucket_cap_mb>, 1e7), "Bucket size in MiB");
  bucketed("overlap_grad_sync", flag(of_adam<&O::overlap_grad_sync>), "Reduce during the backward pass");
  Adder{keys, kinds({adam, adam_2022, nemo_adam, ddp, fsdp})}(
      "grad_sync_dtype", float_type(of_adam<&O::grad_sync_dtype>), "Type in which gradients travel");
  Adder{keys, kinds({fsdp})}("sharding_strategy", choice(of_adam<&O::sharding_strategy>, {"full", "grad", "hybrid"}),
                             "grad keeps weights gathered; hybrid shards within nodes");
}

void add_apex_adam_keys(std::vector<JobKey>& keys) {
  using O = AdamOptions;
  const Adder any{keys, kinds({adam, adam_2022, nemo_adam})};
  any("param_sync_dtype", float_type(of_adam<&O::param_sync_dtype>), "Type in which weights travel");
  any("dtype", float_type(of_adam<&O::dtype>), "Type of the state");
  any("distributed_size", integer(of_adam<&O::distributed_size>, 0, max_ranks),
      "Ranks that share one copy of the state; 0 is all");
  any("pipeline_size", integer(of_adam<&O::pipeline_size>, 1, max_streams), "Side streams");
  any("average_grad_sync", flag(of_adam<&O::average_grad_sync>), "Average gradients instead of summing them");
  any("amsgrad", flag(of_adam<&O::amsgrad>), "Must be false");
  Adder{keys, kinds({adam_2022})}("fused_grad_copy", flag(of_adam<&O::fused_grad_copy>), "Copy gradients in one call");

  const Adder current{keys, kinds({adam, nemo_adam})};
  current("overlap_param_sync", flag(of_adam<&O::overlap_param_sync>), "Gather weights during the next forward pass");
  current("contiguous_grad_buffer", flag(of_adam<&O::contiguous_grad_buffer>), "Buckets are slices of one buffer");
  current("contiguous_param_buffer", flag(of_adam<&O::contiguous_param_buffer>), "Weights alias the gather buffer");
  current("store_params", flag(of_adam<&O::store_params>), "Keep master weights");
  current("store_param_remainders", flag(of_adam<&O::store_param_remainders>), "Keep only their low 16 bits");
  current("with_scaled_states", flag(of_adam<&O::with_scaled_states>), "Scale a 16-bit state by fragment");
  current("nccl_ub", flag(of_adam<&O::nccl_ub>), "Register the buffers with NCCL");
  current("capturable", flag(of_adam<&O::capturable>), "Keep the step's scalars on the device");

  const Adder nemo{keys, kinds({nemo_adam})};
  nemo("distribute_within_nodes", flag(of_adam<&O::distribute_within_nodes>), "Shard within each node");
  nemo("disable_distributed_parameters", flag(of_adam<&O::disable_distributed_parameters>), "Do not shard");
  nemo("distributed_adam_bucket_merge_size", integer(of_adam<&O::distributed_adam_bucket_merge_size>, 1, 4096),
       "Layers in one bucket request");
  nemo("with_fp32_embedding_grads", flag(of_adam<&O::with_fp32_embedding_grads>), "Reduce the embeddings in fp32");
}

void add_megatron_keys(std::vector<JobKey>& keys) {
  using O = MegatronOptions;
  const Adder add{keys, kinds({megatron})};
  add("bucket_size", integer(of_megatron<&O::bucket_size>, 0, std::int64_t{1} << 48),
      "Bucket size in elements; 0 is Megatron's default");
  add("overlap_grad_reduce", flag(of_megatron<&O::overlap_grad_reduce>), "Reduce during the backward pass");
  add("overlap_param_gather", flag(of_megatron<&O::overlap_param_gather>), "Gather during the next forward pass");
  add("align_param_gather", flag(of_megatron<&O::align_param_gather>), "The pipeline schedule starts the gathers");
  add("delay_grad_reduce", flag(of_megatron<&O::delay_grad_reduce>), "The pipeline schedule starts the reductions");
  add("grad_reduce_in_fp32", flag(of_megatron<&O::grad_reduce_in_fp32>), "Accumulate and reduce gradients in fp32");
  add("average_in_collective", flag(of_megatron<&O::average_in_collective>), "Let NCCL average");
  add("num_distributed_optimizer_instances",
      integer(of_megatron<&O::num_distributed_optimizer_instances>, 1, max_ranks), "Copies of the state");
  add("pad_buckets_for_high_nccl_busbw", flag(of_megatron<&O::pad_buckets_for_high_nccl_busbw>),
      "Pad buckets to multiples of 65,536");
  add("fp8_param_gather", flag(of_megatron<&O::fp8_param_gather>), "Gather FP8 weights in one byte each");
  Adder{keys, kinds({megatron, ddp})}("num_buckets", integer(of_megatron<&O::num_buckets>, 1, 1 << 20),
                                      "In place of a size: a bucket is this share of a stage's weights");
}

/// Upstream options that a pasted constructor call may hold, and that change neither time nor memory.
void add_idle_keys(std::vector<JobKey>& keys) {
  const Adder add{keys, {[](const Job&) { return false; }, "the upstream optimizer, where it costs nothing"}};
  const Field nothing{[](Job&, const Setting&) {}, [](const Job&) { return Value(); }, "{}", [](Job&) {}};
  for (const char* name : {"lock_timeout", "model_parallel", "model_parallel_rank", "sigma_scale"})
    add(name, nothing, "Ignored");
}

}  // namespace

void add_optimizer_keys(std::vector<JobKey>& keys) {
  add_shared_keys(keys);
  add_lamb_keys(keys);
  add_bucketed_keys(keys);
  add_apex_adam_keys(keys);
  add_megatron_keys(keys);
  add_sparse_keys(keys);
  add_idle_keys(keys);
}

}  // namespace stepcast::fields
