#include <algorithm>

#include "sim/job/options.hpp"
#include "sim/job/rules.hpp"

namespace stepcast::rules {
namespace {

/// A size of 0 or less stands for a default, and a job without GPUs has no ranks to divide yet.
Verdict check_divides_replicas(const Job& job, const char* key, int size) {
  const int replicas = job.replica_count();
  if (size <= 0 || replicas % size == 0) return {};
  return broken({key}, "{} is {}, but it must divide the {} data-parallel GPUs; use {}", key, size, replicas,
                nearest_divisors(replicas, size));
}

Verdict check_lamb(const Job& job) {
  const LambOptions& lamb = job.optimizer.lamb;
  if (lamb.set_param_views_to_flat_buffer && lamb.e5m2_allgather) {
    return broken({"optimizer.e5m2_allgather"},
                  "optimizer.e5m2_allgather excludes set_param_views_to_flat_buffer, since weights cannot alias a "
                  "one-byte buffer; switch one off");
  }
  if (lamb.set_param_views_to_flat_buffer && job.training.precision == Precision::fp32 &&
      job.training.software != Software::native) {
    return broken({"optimizer.set_param_views_to_flat_buffer"},
                  "optimizer.set_param_views_to_flat_buffer needs 16-bit weights; switch it off, or set "
                  "training.precision=fp16");
  }
  return check_divides_replicas(job, "optimizer.dwu_group_size", lamb.dwu_group_size);
}

Verdict check_early_adam(const AdamOptions& adam) {
  if (adam.dtype != DType::fp32) {
    return broken({"optimizer.dtype"}, "optimizer.dtype is {}, but adam-2022 keeps its state in fp32; use that",
                  name_of(adam.dtype));
  }
  if (adam.grad_sync_dtype == DType::bf16) {
    return broken({"optimizer.grad_sync_dtype"},
                  "optimizer.grad_sync_dtype is bf16, which adam-2022 lacks; use fp32 or fp16");
  }
  if (adam.param_sync_dtype != adam.grad_sync_dtype) {
    return broken({"optimizer.param_sync_dtype", "optimizer.grad_sync_dtype"},
                  "optimizer.param_sync_dtype is {}, but adam-2022 needs it equal to grad_sync_dtype; use {}",
                  name_of(adam.param_sync_dtype), name_of(adam.grad_sync_dtype));
  }
  return {};
}

Verdict check_adam_state(const AdamOptions& adam) {
  if (adam.store_param_remainders &&
      (adam.dtype != DType::fp32 || adam.param_sync_dtype != DType::bf16 || adam.store_params)) {
    return broken({"optimizer.store_param_remainders"},
                  "optimizer.store_param_remainders needs dtype=fp32, param_sync_dtype=bf16 and store_params=false; "
                  "set those, or switch it off");
  }
  if (adam.with_scaled_states &&
      (adam.dtype == DType::fp32 || !adam.store_params || adam.param_sync_dtype == DType::fp32)) {
    return broken({"optimizer.with_scaled_states"},
                  "optimizer.with_scaled_states needs a 16-bit dtype, a 16-bit param_sync_dtype and store_params=true; "
                  "set those, or switch it off");
  }
  if (adam.capturable && (adam.store_param_remainders || adam.with_scaled_states)) {
    return broken({"optimizer.capturable"},
                  "optimizer.capturable excludes store_param_remainders and with_scaled_states; switch one off");
  }
  return {};
}

Verdict check_adam_buffers(const Job& job) {
  const AdamOptions& adam = job.optimizer.adam;
  if (adam.contiguous_param_buffer && adam.param_sync_dtype != job.training.model_type()) {
    return broken({"optimizer.contiguous_param_buffer"},
                  "optimizer.contiguous_param_buffer needs weights to travel in their own type; set "
                  "optimizer.param_sync_dtype={}, or switch it off",
                  name_of(job.training.model_type()));
  }
  if (adam.nccl_ub && !adam.contiguous_grad_buffer) {
    return broken({"optimizer.nccl_ub"}, "optimizer.nccl_ub needs contiguous_grad_buffer; switch that on");
  }
  return {};
}

Verdict check_apex_adam(const Job& job, int gpus_per_node) {
  const AdamOptions& adam = job.optimizer.adam;
  if (adam.amsgrad) return broken({"optimizer.amsgrad"}, "optimizer.amsgrad is true, which Apex rejects; remove it");
  if (auto violation =
          job.optimizer.kind == OptimizerKind::adam_2022 ? check_early_adam(adam) : check_adam_state(adam)) {
    return violation;
  }
  if (auto violation = check_adam_buffers(job)) return violation;
  if (adam.disable_distributed_parameters) return {};
  if (adam.distribute_within_nodes && gpus_per_node > 0 && adam.distributed_size > 0 &&
      adam.distributed_size != std::min(gpus_per_node, job.replica_count())) {
    return broken({"optimizer.distributed_size"},
                  "optimizer.distributed_size is {}, but distribute_within_nodes makes it a node's {}; remove one",
                  adam.distributed_size, gpus_per_node);
  }
  return check_divides_replicas(job, "optimizer.distributed_size", adam.distributed_size);
}

Verdict check_megatron(const Job& job) {
  const MegatronOptions& megatron = job.optimizer.megatron;
  if (megatron.overlap_param_gather && !megatron.overlap_grad_reduce) {
    return broken({"optimizer.overlap_param_gather"},
                  "optimizer.overlap_param_gather needs overlap_grad_reduce; switch that on too");
  }
  if (megatron.num_buckets > 0 && megatron.bucket_size > 0) {
    return broken({"optimizer.num_buckets"}, "optimizer.num_buckets excludes bucket_size; remove one");
  }
  if (megatron.fp8_param_gather && !job.training.fp8_params) {
    return broken({"optimizer.fp8_param_gather"},
                  "optimizer.fp8_param_gather needs FP8 weights; set training.fp8_params=true, or switch it off");
  }
  const int instances = megatron.num_distributed_optimizer_instances;
  const char* key = "optimizer.num_distributed_optimizer_instances";
  if (auto violation = check_divides_replicas(job, key, instances)) return violation;
  const int expert_replicas = job.replica_count() / job.parallel.ep;
  if (expert_replicas % instances != 0) {
    return broken({key}, "{} is {}, but it must divide the {} GPUs that hold the same experts; use {}", key, instances,
                  expert_replicas, nearest_divisors(expert_replicas, instances));
  }
  return {};
}

Verdict check_fsdp(const Job& job) {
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
  if (job.optimizer.adam.sharding_strategy == ShardingStrategy::hybrid && job.parallel.tp > 1) {
    return broken({"optimizer.sharding_strategy"},
                  "optimizer.sharding_strategy is hybrid, which needs parallel.tp=1; use full or grad");
  }
  return {};
}

}  // namespace

Verdict check_optimizer(const Job& job, int gpus_per_node) {
  using enum OptimizerKind;
  const OptimizerKind kind = job.optimizer.kind;
  if (job.parallel.ep > 1 && kind != megatron && kind != ddp && kind != none) {
    return broken({"optimizer.kind", "parallel.ep"},
                  "optimizer.kind is {}, which has no groups for experts; with parallel.ep above 1, use megatron",
                  name_of(kind));
  }
  switch (kind) {
    case lamb: return check_lamb(job);
    case adam:
    case adam_2022:
    case nemo_adam: return check_apex_adam(job, gpus_per_node);
    case megatron: return check_megatron(job);
    case fsdp: return check_fsdp(job);
    case sparse: return check_sparse(job);
    default: return {};
  }
}

}  // namespace stepcast::rules
