#include "sim/job/defaults.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "sim/base/document.hpp"
#include "sim/base/units.hpp"
#include "sim/job/hardware.hpp"
#include "sim/job/keys.hpp"
#include "sim/job/listed_model.hpp"
#include "sim/job/options.hpp"
#include "sim/job/sparse.hpp"

namespace stepcast {
namespace {

constexpr int longest_assumed_seq = 4096;
constexpr int seq_without_any_hint = 2048;
constexpr double ddp_bucket_cap_mb = 25;

/// Safe before the rules have been checked; 0 where there are too few GPUs, or none.
std::int64_t data_parallel_size(const Job& job) {
  const Parallel& split = job.parallel;
  return job.cluster.gpus / (std::int64_t{split.tp} * split.cp * split.pp);
}

std::string elements_and_bytes(std::int64_t elements, DType type) {
  return fmt::format("{} elements ({} of {})", format_count(elements), format_bytes(elements * bytes_of(type)),
                     name_of(type));
}

std::string share_of_weights(const MegatronOptions& megatron) {
  return fmt::format("1/{} of a stage's weights", megatron.num_buckets);
}

std::string_view release_name(const Job& job) {
  return name_of(job.training.release.value_or(Release::megatron_lm_0_21));
}

std::string megatron_bucket(const Job& job) {
  const MegatronOptions& megatron = job.optimizer.megatron;
  if (!megatron.overlap_grad_reduce) return "unbounded, since overlap_grad_reduce is off";
  if (megatron.num_buckets > 0) return share_of_weights(megatron);
  if (megatron.bucket_size == 0 && data_parallel_size(job) == 0) return "a default that depends on the GPU count";
  const std::int64_t elements = megatron.bucket_size > 0 ? megatron.bucket_size : default_megatron_bucket_size(job);
  return elements_and_bytes(elements, megatron.grad_reduce_in_fp32 ? DType::fp32 : job.training.model_type());
}

class Defaults {
 public:
  Defaults(Job& job, const JobDraft& draft, Notes& notes) : job_(job), draft_(draft), notes_(notes) {}

  void fill() {
    fill_recorded_defaults(job_, draft_);
    fill_hardware_defaults(job_, draft_, notes_);
    fill_release();
    fill_experts();
    if (job_.model.is_transformer()) {
      fill_shape();
      fill_sequence();
      fill_attention_kernel();
    }
    fill_batch();
    fill_fp8();
    fill_gather_alignment();
    fill_adam();
    if (job_.optimizer.kind == OptimizerKind::sparse) fill_sparse_defaults(job_.optimizer.sparse, draft_, notes_);
    if (!job_.model.empty()) note_plain_defaults();
  }

 private:
  bool absent(std::string_view key) const { return draft_.find(key) == nullptr; }
  void assume(std::string note) { notes_.assumptions.push_back(std::move(note)); }

  /// The newest that runs the job. MegatronGPTModel, which reads NeMo's YAML files, ends with NeMo 2.5.
  void fill_release() {
    Training& training = job_.training;
    if (training.release) return;
    const OptimizerKind kind = job_.optimizer.kind;
    const Framework framework = draft_.framework;
    std::string_view reason = "the newest";
    if (framework == Framework::nemo || (framework == Framework::none && kind == OptimizerKind::nemo_adam)) {
      training.release = job_.parallel.vpp > 1 ? Release::nemo_2_3 : Release::nemo_2_5;
      reason = job_.parallel.vpp > 1 ? "the last that interleaves" : "the last that reads YAML files";
    } else if (framework == Framework::megatron_lm || kind == OptimizerKind::megatron) {
      const bool older =
          framework == Framework::none && !absent("training.software") && training.software < Software::te_2025;
      training.release = older ? Release::megatron_core_0_13 : Release::megatron_lm_0_21;
      if (older) reason = "the nearest to training.software";
    }
    if (training.release && !job_.model.empty()) {
      assume(fmt::format("training.release is {}, {}", name_of(*training.release), reason));
    }
  }

  void fill_experts() {
    if (job_.model.experts == 0 || job_.training.release != Release::megatron_lm_0_13) return;
    if (absent("parallel.moe_dispatcher")) job_.parallel.moe_dispatcher = MoeDispatcher::allgather;
    if (absent("parallel.grouped_gemm")) job_.parallel.grouped_gemm = false;
  }

  double replicated_bucket_cap_mb() const {
    const auto release = job_.training.release;
    if (!release || is_nemo(*release)) return ddp_bucket_cap_mb;
    const std::int64_t elements = default_megatron_bucket_size(data_parallel_size(job_) > 0 ? job_ : Job{});
    return static_cast<double>(elements * bytes_of(job_.optimizer.adam.grad_sync_dtype)) / mebibyte;
  }

  void fill_shape() {
    Model& model = job_.model;
    if (absent("model.kv_heads")) model.kv_heads = model.heads;
    if (absent("model.qkv_bias")) model.qkv_bias = model.bias;
    // Where heads do not divide the hidden size this stays 0, which a rule reports.
    if (absent("model.head_dim") && model.hidden % model.heads == 0) model.head_dim = model.hidden / model.heads;
    if (absent("model.ffn")) {
      model.ffn = 4 * model.hidden;
      assume(fmt::format("model.ffn is {}, four times the hidden size", model.ffn));
    }
  }

  void fill_sequence() {
    Model& model = job_.model;
    if (absent("model.seq") && absent("model.max_positions")) {
      model.seq = seq_without_any_hint;
      assume(fmt::format("model.seq is {}, since no input gives a sequence length", model.seq));
    } else if (absent("model.seq")) {
      model.seq = std::min(model.max_positions, longest_assumed_seq);
      assume(fmt::format("model.seq is {}: the model's {} positions, at most {}", model.seq, model.max_positions,
                         longest_assumed_seq));
    }
    if (absent("model.max_positions")) model.max_positions = model.seq;
  }

  /// The one published recipe behind this pairing is llm-foundry's for MPT, which sets `attn_impl: triton`.
  void fill_attention_kernel() {
    Training& training = job_.training;
    if (training.software != Software::pytorch || job_.optimizer.kind != OptimizerKind::fsdp) return;
    if (!absent("training.attention_kernel") || !training.flash_attention) return;
    training.attention_kernel = AttentionKernel::triton;
    assume(
        "training.attention_kernel is triton, as in llm-foundry's FSDP recipes of 2023; newer trainers use flash2 or "
        "cudnn");
  }

  void fill_batch() {
    const std::int64_t data_parallel = data_parallel_size(job_);
    if (!absent("batch.global") || data_parallel == 0) return;
    job_.batch.global = job_.batch.micro * data_parallel;
    if (job_.model.empty()) return;
    assume(fmt::format("batch.global is {}: one micro-batch for each of {} data-parallel ranks", job_.batch.global,
                       data_parallel));
  }

  /// Megatron-core has one switch for storing weights in FP8 and gathering them so.
  void fill_fp8() {
    if (job_.optimizer.kind != OptimizerKind::megatron) return;
    bool& gather = job_.optimizer.megatron.fp8_param_gather;
    if (absent("optimizer.fp8_param_gather")) gather = job_.training.fp8_params;
    if (absent("training.fp8_params")) job_.training.fp8_params = gather;
  }

  /// Since Megatron-core 0.9, Megatron-LM's command line and NeMo's recipes both turn it on for interleaved schedules.
  void fill_gather_alignment() {
    MegatronOptions& megatron = job_.optimizer.megatron;
    if (job_.optimizer.kind != OptimizerKind::megatron || job_.training.software != Software::te_2025) return;
    if (!absent("optimizer.align_param_gather") || !megatron.overlap_param_gather || job_.parallel.vpp == 1) return;
    megatron.align_param_gather = true;
    assume("optimizer.align_param_gather is true, as Megatron-LM and NeMo set it in 2025 for an interleaved schedule");
  }

  void fill_adam() {
    const OptimizerKind kind = job_.optimizer.kind;
    AdamOptions& adam = job_.optimizer.adam;
    if (absent("optimizer.grad_sync_dtype")) adam.grad_sync_dtype = adam.dtype;
    if (kind == OptimizerKind::fsdp) adam.param_sync_dtype = job_.training.model_type();
    if (kind == OptimizerKind::ddp && absent("optimizer.bucket_cap_mb"))
      adam.bucket_cap_mb = replicated_bucket_cap_mb();
    if (absent("optimizer.param_sync_dtype")) {
      if (kind == OptimizerKind::adam) adam.param_sync_dtype = adam.dtype;
      if (kind == OptimizerKind::adam_2022) adam.param_sync_dtype = adam.grad_sync_dtype;
      if (kind == OptimizerKind::nemo_adam) adam.param_sync_dtype = job_.training.model_type();
    }
    if (kind == OptimizerKind::nemo_adam) fill_nemo_adam(adam);
  }

  void fill_nemo_adam(AdamOptions& adam) {
    if (absent("optimizer.contiguous_grad_buffer")) adam.contiguous_grad_buffer = true;
    if (absent("optimizer.store_param_remainders")) {
      const bool wants_master = !absent("optimizer.store_params") && adam.store_params;
      adam.store_param_remainders = job_.training.model_type() == DType::bf16 && adam.dtype == DType::fp32 &&
                                    adam.param_sync_dtype == DType::bf16 && !wants_master && !adam.capturable;
    }
    if (absent("optimizer.store_params")) adam.store_params = !adam.store_param_remainders;
  }

  void note_plain_defaults() {
    if (absent("batch.micro") && job_.model.recorded_micro == 0)
      assume(fmt::format("batch.micro is {}", job_.batch.micro));
    if (absent("training.precision") && !job_.model.recorded_precision)
      assume(fmt::format("training.precision is {}", name_of(job_.training.precision)));
    if (absent("training.software")) assume(fmt::format("training.software is {}", name_of(job_.training.software)));
    if (absent("optimizer.kind")) assume(fmt::format("optimizer.kind is {}", name_of(job_.optimizer.kind)));
    const MegatronOptions& megatron = job_.optimizer.megatron;
    if (job_.optimizer.kind == OptimizerKind::megatron && megatron.overlap_grad_reduce && megatron.bucket_size == 0 &&
        megatron.num_buckets == 0 && data_parallel_size(job_) > 0) {
      assume(fmt::format("optimizer.bucket_size is {}, the default of {}", megatron_bucket(job_), release_name(job_)));
    }
  }

  Job& job_;
  const JobDraft& draft_;
  Notes& notes_;
};

void settle_parallel(Job& job, std::vector<std::string>& warnings) {
  Parallel& split = job.parallel;
  if (split.sequence_parallel && split.tp == 1) {
    split.sequence_parallel = false;
    warnings.emplace_back("parallel.sequence_parallel is switched off, as NeMo and Megatron do: it needs tp above 1");
  }
  if (split.tp_overlap && (!split.sequence_parallel || job.optimizer.kind == OptimizerKind::fsdp)) {
    split.tp_overlap = false;
    warnings.push_back(fmt::format("parallel.tp_overlap is switched off, as NeMo does: {}",
                                   split.sequence_parallel ? "FSDP excludes it" : "it needs sequence_parallel"));
  }
}

void warn_of_lamb(const Job& job, std::vector<std::string>& warnings) {
  const LambOptions& lamb = job.optimizer.lamb;
  const auto idle = [&](bool is_idle, std::string_view key, std::string_view when) {
    if (is_idle) warnings.push_back(fmt::format("optimizer.{} has no effect {}", key, when));
  };
  idle(lamb.fused_norm && lamb.clip_after_ar, "fused_norm", "while clip_after_ar is true");
  idle(lamb.fuse_scale && lamb.clip_after_ar, "fuse_scale", "while clip_after_ar is true");
  idle(lamb.dwu_num_ag_pg > 1, "dwu_num_ag_pg", "on time above 1: only the first communicator carries traffic");
  idle(lamb.nccl_allgather_channels > 0 && !lamb.full_ar, "nccl_allgather_channels", "without full_ar");
  idle(!lamb.param_order.empty() && !lamb.set_param_views_to_flat_buffer, "param_order",
       "without set_param_views_to_flat_buffer");
  if (job.training.model_type() == DType::bf16 && job.training.software != Software::native) {
    warnings.emplace_back(
        "Apex's DistributedFusedLAMB supports fp16, not bf16; to train with Apex, set training.precision=fp16, which "
        "moves the same bytes");
  }
}

void warn_of_megatron(const MegatronOptions& megatron, std::vector<std::string>& warnings) {
  if (megatron.bucket_size > 0 && !megatron.overlap_grad_reduce) {
    warnings.emplace_back(
        "optimizer.bucket_size has no effect: without overlap_grad_reduce, Megatron uses one unbounded bucket");
  }
}

}  // namespace

void fill_defaults(Job& job, const JobDraft& draft, Notes& notes) { Defaults(job, draft, notes).fill(); }

std::string describe_bucket_size(const Job& job) {
  if (job.optimizer.kind == OptimizerKind::megatron) {
    return fmt::format("{}, as {} reads it", megatron_bucket(job), release_name(job));
  }
  const auto cap = std::ranges::find(job_keys(), "optimizer.bucket_cap_mb", &JobKey::name);
  if (!cap->applies_to(job)) return {};
  const AdamOptions& options = job.optimizer.adam;
  const bool is_ddp = job.optimizer.kind == OptimizerKind::ddp;
  if (is_ddp && !options.overlap_grad_sync) return "unbounded, since overlap_grad_sync is off";
  if (is_ddp && job.optimizer.megatron.num_buckets > 0) return share_of_weights(job.optimizer.megatron);
  const auto elements = static_cast<std::int64_t>(options.bucket_cap_mb * mebibyte) / bytes_of(options.grad_sync_dtype);
  return elements_and_bytes(elements, options.grad_sync_dtype) +
         (is_ddp ? ", up to the end of a tensor" : ", rounded to aligned shards");
}

void warn_of_unread_keys(const Job& job, const JobDraft& draft, Notes& notes) {
  for (const JobKey& key : job_keys()) {
    const Setting* setting = draft.find(key.name);
    if (!setting || key.applies_to(job) || !draft.entries.at(key.name).assumption.empty()) continue;
    const bool wrong_size = key.name == "optimizer.bucket_cap_mb" && job.optimizer.kind == OptimizerKind::megatron;
    const std::string reason = wrong_size
                                   ? fmt::format(
                                         "the size in force is {}. Megatron-core reads optimizer.bucket_size instead, "
                                         "which NeMo calls ddp_bucket_size",
                                         megatron_bucket(job))
                                   : "it applies only to " + key.scope.description;
    notes.warnings.push_back(fmt::format("{}: {}: {} has no effect; {}", to_string(setting->origin), key.name,
                                         plain_text(setting->value), reason));
  }
}

void settle_idle_settings(Job& job, Notes& notes) {
  settle_parallel(job, notes.warnings);
  if (job.optimizer.kind == OptimizerKind::lamb) warn_of_lamb(job, notes.warnings);
  if (job.optimizer.kind == OptimizerKind::megatron) warn_of_megatron(job.optimizer.megatron, notes.warnings);
  if (job.training.release == Release::nemo_2_5 && job.parallel.vpp > 1) {
    notes.warnings.emplace_back("NeMo refuses parallel.vpp above 1 from 2.4 on; set training.release=nemo-2.3");
  }
  if (job.model.positions == Positions::learned && job.model.seq > job.model.max_positions) {
    notes.warnings.push_back(
        fmt::format("model.seq is {}, but the model has learned only {} positions; raise "
                    "model.max_positions to count the embedding that this would need",
                    job.model.seq, job.model.max_positions));
  }
}

}  // namespace stepcast
