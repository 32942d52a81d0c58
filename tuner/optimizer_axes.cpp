#include <algorithm>
#include <numeric>

#include "sim/base/units.hpp"
#include "sim/engine/simulator.hpp"
#include "sim/job/options.hpp"
#include "sim/job/sparse.hpp"
#include "sim/plan/replicas.hpp"
#include "tuner/axis.hpp"

namespace stepcast {
namespace {

using enum OptimizerKind;

std::vector<Value> off_on() { return {false, true}; }

int replicas_per_node(const Job& job, const Cluster& cluster) {
  return replicas_within_node({job.replica_count(), job.parallel.tp}, cluster.gpus_per_node());
}

/// Groups that neither lie within a node nor fill whole ones only add traffic between nodes.
bool suits_nodes(std::int64_t size, int per_node) { return per_node % size == 0 || size % per_node == 0; }

std::vector<Value> group_sizes(const Job& job, const Cluster& cluster) {
  const int per_node = replicas_per_node(job, cluster);
  return divisors_of(job.replica_count(), [=](std::int64_t size) { return suits_nodes(size, per_node); });
}

std::vector<Axis> lamb_axes(const Job& job, const Cluster& cluster) {
  const auto clips_first = [](const Job& at) { return !at.optimizer.lamb.clip_after_ar; };
  const auto all_reduces = [per_node = replicas_per_node(job, cluster)](const Job& at) {
    const LambOptions& options = at.optimizer.lamb;
    return options.full_ar || (options.dwu_group_size > 0 ? options.dwu_group_size : per_node) < at.replica_count();
  };
  return {
      {.key = "optimizer.dwu_num_blocks", .values = {1, 2, 3, 4, 5, 6, 8, 12, 16}, .changes_shards = true},
      {.key = "optimizer.dwu_num_chunks", .values = {1, 2, 3, 4, 8}, .changes_shards = true},
      {.key = "optimizer.dwu_group_size",
       .values = group_sizes(job, cluster),
       .changes_shards = true,
       .in_force = job.optimizer.lamb.dwu_group_size <= 0 ? replicas_per_node(job, cluster) : Value()},
      {.key = "optimizer.dwu_num_rs_pg",
       .values = {1, 2, 4},
       .is_read = [](const Job& at) { return !at.optimizer.lamb.full_ar; }},
      {.key = "optimizer.dwu_num_ar_pg", .values = {1, 2, 4}, .is_read = all_reduces},
      {.key = "optimizer.dwu_num_ag_pg", .values = {0, 1}},
      {.key = "optimizer.full_ar", .values = off_on()},
      {.key = "optimizer.overlap_reductions", .values = off_on()},
      {.key = "optimizer.fused_norm", .values = off_on(), .is_read = clips_first},
      {.key = "optimizer.fuse_scale", .values = off_on(), .is_read = clips_first},
  };
}

std::vector<Axis> apex_adam_axes(const Job& job, const Cluster& cluster) {
  const AdamOptions& options = job.optimizer.adam;
  const bool early = job.optimizer.kind == adam_2022;
  const auto has_side_streams = [early](const Job& at) {
    const AdamOptions& adam_at = at.optimizer.adam;
    const bool copies = adam_at.distribute_within_nodes || adam_at.disable_distributed_parameters ||
                        (adam_at.distributed_size > 0 && adam_at.distributed_size < at.replica_count());
    return early || copies || !adam_at.contiguous_grad_buffer || !adam_at.contiguous_param_buffer;
  };
  std::vector<Axis> axes{
      {.key = "optimizer.bucket_cap_mb", .values = bucket_caps_mb(job), .changes_shards = true},
      {.key = "optimizer.pipeline_size", .values = {1, 2, 4}, .is_read = has_side_streams},
      {.key = "optimizer.overlap_grad_sync", .values = off_on()},
      {.key = "optimizer.overlap_param_sync", .values = off_on()},
      {.key = "optimizer.contiguous_grad_buffer", .values = off_on()},
      {.key = "optimizer.contiguous_param_buffer", .values = off_on()},
      {.key = "optimizer.nccl_ub", .values = off_on()},
      {.key = "optimizer.fused_grad_copy", .values = off_on()},
      {.key = "optimizer.distributed_adam_bucket_merge_size", .values = {1, 2, 4}, .changes_shards = true},
  };
  if (!options.distribute_within_nodes && !options.disable_distributed_parameters) {
    axes.push_back({.key = "optimizer.distributed_size",
                    .values = group_sizes(job, cluster),
                    .changes_shards = true,
                    .in_force = options.distributed_size == 0 ? job.replica_count() : Value()});
  }
  return axes;
}

std::vector<Axis> megatron_axes(const Job& job, const Cluster& cluster) {
  const int per_node = replicas_per_node(job, cluster);
  const MegatronOptions& options = job.optimizer.megatron;
  const auto leaves_whole_nodes = [&](std::int64_t copies) {
    return suits_nodes(job.replica_count() / copies, per_node);
  };
  return {
      {.key = "optimizer.bucket_size",
       .values = bucket_sizes(job),
       .changes_shards = true,
       .is_read = [](const Job& at) { return at.optimizer.megatron.overlap_grad_reduce; },
       .in_force = options.num_buckets > 0    ? counted_bucket_size(job)
                   : options.bucket_size == 0 ? default_megatron_bucket_size(job)
                                              : Value(),
       .replaces = "optimizer.num_buckets"},
      {.key = "optimizer.overlap_grad_reduce", .values = off_on(), .changes_shards = true},
      {.key = "optimizer.overlap_param_gather", .values = off_on()},
      {.key = "optimizer.align_param_gather",
       .values = off_on(),
       .is_read = [](const Job& at) { return at.optimizer.megatron.overlap_param_gather && at.parallel.vpp > 1; }},
      {.key = "optimizer.delay_grad_reduce",
       .values = off_on(),
       .is_read = [](const Job& at) { return at.optimizer.megatron.overlap_grad_reduce && at.parallel.pp > 1; }},
      {.key = "optimizer.num_distributed_optimizer_instances",
       .values = divisors_of(job.replica_count(), leaves_whole_nodes),
       .changes_shards = true},
  };
}

std::vector<Axis> ddp_axes(const Job& job) {
  Axis cap{.key = "optimizer.bucket_cap_mb",
           .values = bucket_caps_mb(job),
           .is_read = [](const Job& at) { return at.optimizer.adam.overlap_grad_sync; },
           .replaces = "optimizer.num_buckets"};
  if (job.optimizer.megatron.num_buckets > 0) {
    cap.in_force = ceil_div(counted_bucket_size(job) * bytes_of(job.optimizer.adam.grad_sync_dtype), mebibyte);
  }
  return {std::move(cap), {.key = "optimizer.overlap_grad_sync", .values = off_on()}};
}

std::vector<Axis> axes_of_kind(const Job& job, const Cluster& cluster) {
  switch (job.optimizer.kind) {
    case lamb: return lamb_axes(job, cluster);
    case adam:
    case adam_2022:
    case nemo_adam: return apex_adam_axes(job, cluster);
    case megatron: return megatron_axes(job, cluster);
    case ddp: return ddp_axes(job);
    case fsdp:
      return {{.key = "optimizer.sharding_strategy", .values = {"full", "grad", "hybrid"}, .changes_shards = true}};
    case sparse: return {{.key = "optimizer.balance", .values = off_on()}};
    default: return {};
  }
}

}  // namespace

std::vector<Value> divisors_of(std::int64_t number, const std::function<bool(std::int64_t)>& keep) {
  std::vector<std::int64_t> divisors;
  for (std::int64_t divisor = 1; divisor * divisor <= number; ++divisor) {
    if (number % divisor != 0) continue;
    divisors.push_back(divisor);
    if (divisor * divisor != number) divisors.push_back(number / divisor);
  }
  std::erase_if(divisors, std::not_fn(keep));
  std::ranges::sort(divisors);
  return {divisors.begin(), divisors.end()};
}

std::vector<Axis> optimizer_axes(const Job& job, const Cluster& cluster) {
  std::vector<Axis> axes = axes_of_kind(job, cluster);
  std::erase_if(axes, [&](const Axis& axis) { return !has_option(job, axis.key); });
  if (job.cluster.gpus == 1) return axes;
  axes.push_back({.key = "env.NCCL_MAX_NCHANNELS", .values = {"4", "8", "16", Value()}, .reach = Reach::environment});
  if (job.env.cuda_device_max_connections && !needs_single_queue(job, cluster.gpu())) {
    axes.push_back({.key = "env.CUDA_DEVICE_MAX_CONNECTIONS", .values = {Value()}, .reach = Reach::environment});
  }
  return axes;
}

std::vector<Axis> arithmetic_axes(const Job& job) {
  // Apex's early Adam has no bf16.
  const bool half = job.training.model_type() == DType::fp16 || job.optimizer.kind == adam_2022;
  const std::vector<Value> types{half ? "fp16" : "bf16", "fp32"};
  std::vector<Axis> axes{
      {.key = "optimizer.grad_sync_dtype", .values = types, .reach = Reach::workload, .changes_shards = true},
      {.key = "optimizer.param_sync_dtype", .values = types},
      {.key = "optimizer.with_fp32_embedding_grads", .values = off_on(), .changes_shards = true},
      {.key = "optimizer.grad_reduce_in_fp32", .values = off_on(), .reach = Reach::workload},
      {.key = "optimizer.e5m2_allgather", .values = off_on()},
  };
  std::erase_if(axes, [&](const Axis& axis) { return !has_option(job, axis.key); });
  if (job.optimizer.kind != ddp && job.optimizer.kind != sparse) return axes;

  // The density stays, since the lowest would always win.
  std::vector<Value> schemes;
  for (int scheme = 0; scheme <= static_cast<int>(SparseScheme::oktopk); ++scheme) {
    schemes.emplace_back(name_of(static_cast<SparseScheme>(scheme)));
  }
  const auto is_sparse = [](const Job& at) { return at.optimizer.kind == sparse; };
  axes.push_back({.key = "optimizer.kind", .values = {"sparse"}, .reach = Reach::workload, .changes_shards = true});
  axes.push_back({.key = "optimizer.scheme", .values = schemes, .is_read = is_sparse});
  axes.push_back(
      {.key = "optimizer.merge_elements", .values = {1 << 22, 1 << 24, 1 << 26, 1 << 28}, .is_read = is_sparse});
  return axes;
}

}  // namespace stepcast
