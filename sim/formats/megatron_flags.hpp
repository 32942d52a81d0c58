#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace stepcast {

/// A job key that is a Megatron-LM flag under another name. The reader and the writer of flags both go by this table.
struct MegatronFlag {
  enum class Form { value, switches_on, switches_off };

  const char* job_key;
  std::string_view flag;
  Form form = Form::value;
  std::optional<std::string_view> kind;  ///< The only optimizer that reads it.
};

inline constexpr auto megatron_flags = [] {
  using enum MegatronFlag::Form;
  return std::to_array<MegatronFlag>({
      {"parallel.tp", "--tensor-model-parallel-size"},
      {"parallel.pp", "--pipeline-model-parallel-size"},
      {"parallel.cp", "--context-parallel-size"},
      {"parallel.ep", "--expert-model-parallel-size"},
      {"parallel.sequence_parallel", "--sequence-parallel", switches_on},
      {"parallel.tp_overlap", "--tp-comm-overlap", switches_on},
      {"parallel.defer_embedding_wgrad", "--defer-embedding-wgrad-compute", switches_on},
      {"batch.micro", "--micro-batch-size"},
      {"batch.global", "--global-batch-size"},
      {"training.fp32_residual_connection", "--fp32-residual-connection", switches_on},
      {"training.fp8_params", "--fp8-param-gather", switches_on},
      {"optimizer.bucket_size", "--ddp-bucket-size", value, "megatron"},
      {"optimizer.num_buckets", "--ddp-num-buckets", value, "megatron"},
      {"optimizer.num_buckets", "--ddp-num-buckets", value, "ddp"},
      {"optimizer.overlap_grad_reduce", "--overlap-grad-reduce", switches_on, "megatron"},
      {"optimizer.overlap_param_gather", "--overlap-param-gather", switches_on, "megatron"},
      {"optimizer.delay_grad_reduce", "--no-align-grad-reduce", switches_off, "megatron"},
      {"optimizer.average_in_collective", "--ddp-average-in-collective", switches_on, "megatron"},
      {"optimizer.num_distributed_optimizer_instances", "--num-distributed-optimizer-instances", value, "megatron"},
      {"optimizer.pad_buckets_for_high_nccl_busbw", "--ddp-pad-buckets-for-high-nccl-busbw", switches_on, "megatron"},
      {"optimizer.overlap_grad_sync", "--overlap-grad-reduce", switches_on, "ddp"},
  });
}();

}  // namespace stepcast
