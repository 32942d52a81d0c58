#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "sim/base/dtype.hpp"

namespace stepcast {

enum class OptimizerKind { lamb, adam, adam_2022, nemo_adam, megatron, ddp, fsdp, sparse, none };

/// The arithmetic of one update, which no layout changes.
struct Hyperparameters {
  double lr = 1e-3;
  std::array<double, 2> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  double max_grad_norm = 0;  ///< 0 turns clipping off.
  bool bias_correction = true;
  bool adam_w_mode = true;     ///< Decoupled decay, otherwise L2.
  bool grad_averaging = true;  ///< LAMB only.
  bool use_nvlamb = false;     ///< LAMB only.
};

// Options keep their upstream names and defaults.

struct LambOptions {
  bool overlap_reductions = true;
  int dwu_group_size = 0;  ///< 0 or less: one node's GPUs.
  int dwu_num_blocks = 4;
  int dwu_num_chunks = 4;
  int dwu_num_rs_pg = 1;
  int dwu_num_ar_pg = 4;
  int dwu_num_ag_pg = 0;
  bool full_ar = false;
  bool clip_after_ar = true;
  bool fused_norm = false;
  bool fuse_scale = false;
  bool e5m2_allgather = false;
  bool set_param_views_to_flat_buffer = false;
  std::vector<std::string> param_order;  ///< Tensor names, or their registration numbers.
  bool skip_allgather = false;
  int nccl_allgather_channels = 0;
  bool step_supports_amp_scaling = true;
  bool verbose = false;
};

enum class ShardingStrategy { full, grad, hybrid };

/// Apex's Adam in both schedules, and NeMo's subclass. `ddp` and `fsdp` read the options that they share with them.
struct AdamOptions {
  bool amsgrad = false;
  DType dtype = DType::fp32;
  DType grad_sync_dtype = DType::fp32;
  DType param_sync_dtype = DType::fp32;
  int distributed_size = 0;  ///< 0: every data-parallel rank.
  bool average_grad_sync = true;
  bool overlap_grad_sync = true;
  bool overlap_param_sync = false;
  double bucket_cap_mb = 100;
  int pipeline_size = 2;
  bool contiguous_grad_buffer = false;
  bool contiguous_param_buffer = false;
  bool store_params = true;
  bool store_param_remainders = false;
  bool with_scaled_states = false;
  bool nccl_ub = false;
  bool capturable = false;
  bool fused_grad_copy = false;
  bool distribute_within_nodes = false;
  bool disable_distributed_parameters = false;
  int distributed_adam_bucket_merge_size = 1;
  bool with_fp32_embedding_grads = true;
  ShardingStrategy sharding_strategy = ShardingStrategy::full;  ///< `fsdp` only.
};

struct MegatronOptions {
  std::int64_t bucket_size = 0;  ///< Elements. 0: the default for the data-parallel size.
  bool overlap_grad_reduce = false;
  bool overlap_param_gather = false;
  bool align_param_gather = false;
  bool delay_grad_reduce = true;  ///< The pipeline schedule, not the backward pass, starts the reductions.
  bool grad_reduce_in_fp32 = false;
  bool average_in_collective = false;
  int num_distributed_optimizer_instances = 1;
  bool pad_buckets_for_high_nccl_busbw = false;
  bool fp8_param_gather = false;
  int num_buckets = 0;  ///< If set, a bucket is this share of a stage's weights. `ddp` reads it too.
};

enum class SparseScheme {
  dense,
  topk_a,
  topk_a2,
  topk_a_opt,
  gtopk,
  topk_sa,
  gaussiank,
  gaussiank_concat,
  gaussiank_sa,
  oktopk,
};
/// Which of Ok-Topk's three copies gives the constants.
enum class OkTopkVariant { vgg, lstm, bert };
enum class SparseUpdate { sgd, adam };

struct SparseOptions {
  SparseScheme scheme = SparseScheme::oktopk;
  bool sparse = true;  ///< False forces the dense scheme.
  double density = 0.001;
  std::vector<double> density_schedule;  ///< One for each of the first epochs; `density` follows.
  std::int64_t steps_per_epoch = 0;
  std::int64_t warmup_steps = 512;
  std::int64_t merge_elements = std::int64_t{640} << 20;
  double norm_clip = 0;  ///< 0: off.
  OkTopkVariant oktopk_constants = OkTopkVariant::vgg;
  int threshold_period = 32;
  int region_period = 64;
  bool balance = false;
  SparseUpdate update = SparseUpdate::sgd;
  double momentum = 0;
  bool diagnostics = false;
  // What the simulator assumes of the gradients.
  double selection_overlap = 0;  ///< The share of a rank's selection that all ranks have in common.
  double region_skew = 1;        ///< The load of the busiest equal region over the mean.

  SparseScheme effective_scheme() const { return sparse ? scheme : SparseScheme::dense; }
};

struct Optimizer {
  OptimizerKind kind = OptimizerKind::adam;
  Hyperparameters hyper;
  LambOptions lamb;
  AdamOptions adam;
  MegatronOptions megatron;
  SparseOptions sparse;
};

}  // namespace stepcast
