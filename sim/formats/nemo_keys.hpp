#pragma once

#include <array>
#include <optional>
#include <string_view>

namespace stepcast {

/// A job key that is a NeMo key under another name. The reader and the writer of overrides both go by this table.
struct NemoKey {
  const char* job_key;
  std::string_view path;
  std::optional<std::string_view> kind;  ///< The only optimizer that reads it.
};

inline constexpr auto nemo_keys = std::to_array<NemoKey>({
    {"parallel.tp", "model.tensor_model_parallel_size"},
    {"parallel.pp", "model.pipeline_model_parallel_size"},
    {"parallel.vpp", "model.virtual_pipeline_model_parallel_size"},
    {"parallel.cp", "model.context_parallel_size"},
    {"parallel.ep", "model.expert_model_parallel_size"},
    {"parallel.sequence_parallel", "model.sequence_parallel"},
    {"parallel.tp_overlap", "model.ub_tp_comm_overlap"},
    {"parallel.p2p_overlap", "model.overlap_p2p_comm"},
    {"parallel.defer_embedding_wgrad", "model.defer_embedding_wgrad_compute"},
    {"batch.micro", "model.micro_batch_size"},
    {"batch.global", "model.global_batch_size"},
    {"training.fp32_residual_connection", "model.fp32_residual_connection"},
    {"optimizer.distributed_adam_bucket_merge_size", "model.distributed_adam_bucket_merge_size", "nemo-adam"},
    {"optimizer.with_fp32_embedding_grads", "model.with_fp32_embedding_grads", "nemo-adam"},
    {"optimizer.bucket_size", "model.optim.ddp_bucket_size", "megatron"},
    {"optimizer.overlap_grad_reduce", "model.optim.overlap_grad_sync", "megatron"},
    {"optimizer.overlap_param_gather", "model.optim.overlap_param_sync", "megatron"},
    {"optimizer.align_param_gather", "model.optim.align_param_gather", "megatron"},
    {"optimizer.delay_grad_reduce", "model.optim.align_grad_reduce", "megatron"},
    {"optimizer.average_in_collective", "model.optim.average_in_collective", "megatron"},
    {"optimizer.num_distributed_optimizer_instances", "model.optim.num_distributed_optimizer_instances", "megatron"},
    {"optimizer.bucket_cap_mb", "model.grad_allreduce_chunk_size_mb", "ddp"},
    {"optimizer.sharding_strategy", "model.fsdp_sharding_strategy", "fsdp"},
    {"optimizer.grad_sync_dtype", "model.fsdp_grad_reduce_dtype", "fsdp"},
});

/// With both, the embedding and the loss each take a layer's place in the pipeline.
inline constexpr std::array nemo_split_keys{"model.account_for_embedding_in_pipeline_split",
                                            "model.account_for_loss_in_pipeline_split"};

/// NeMo hands these from `model.optim` to Apex's constructor under their own names.
inline constexpr std::array nemo_apex_options{"bucket_cap_mb",
                                              "overlap_grad_sync",
                                              "overlap_param_sync",
                                              "contiguous_grad_buffer",
                                              "contiguous_param_buffer",
                                              "grad_sync_dtype",
                                              "param_sync_dtype",
                                              "dtype",
                                              "distributed_size",
                                              "pipeline_size",
                                              "distribute_within_nodes",
                                              "disable_distributed_parameters",
                                              "store_params",
                                              "store_param_remainders",
                                              "with_scaled_states",
                                              "nccl_ub",
                                              "capturable",
                                              "average_grad_sync",
                                              "amsgrad"};

}  // namespace stepcast
