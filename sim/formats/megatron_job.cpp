#include "sim/formats/megatron_job.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <utility>

#include "sim/base/text.hpp"
#include "sim/base/units.hpp"
#include "sim/formats/megatron_flags.hpp"
#include "sim/job/options.hpp"

namespace stepcast {
namespace {

constexpr int default_vocab_multiple = 128;
constexpr double default_weight_decay = 0.01;

/// Flags that change neither time nor memory, or that only qualify a feature with a flag of its own.
constexpr std::string_view harmless =
    "--log-* --no-log-* --tensorboard-* --wandb-* --one-logger-* --no-one-logger --timing-log-* --profile* --save* "
    "--load* --no-save-* --no-load-* *ckpt* --async-save --finetune --pretrained-checkpoint *-checkpoint-args "
    "--eval-* --exit-* --train-* --lr-* *-lr *param-scheduler *-weight-decay *data-path --data-* --mock-data --split "
    "--num-workers --num-dataset-* --dataloader-type --no-mmap-bin-files --tokenizer-* --tiktoken-* --vocab-file "
    "--merge-file --seed --init-method-* --rotary-* *rope-scaling* *-epsilon *-dropout *-loss-scale "
    "--loss-scale-window "
    "--hysteresis --distributed-* --use-mcore-models --use-flash-attn* --manual-gc* --no-manual-gc-eval --fp8-amax-* "
    "--fp8-margin --fp8-interval --moe-aux-loss-coeff --moe-z-loss-coeff --moe-router-load-balancing-type "
    "--moe-router-pre-softmax --moe-router-score-function --moe-per-layer-logging --apply-layernorm-1p "
    "*query-key-layer-scaling --attention-softmax-in-fp32 --eod-mask-loss --reset-position-ids "
    "--use-cpu-initialization "
    "--no-create-attention-mask-in-dataloader --calculate-per-token-loss --cross-entropy-loss-fusion --local-rank "
    "--account-for-* --no-barrier-with-level-1-timing --tp-comm-overlap-cfg --adlr-* --mask-prob --short-seq-prob "
    "--nnodes --nproc-per-node --node-rank --master-* --rdzv-* --te-rng-tracker --cuda-graph-* --trust-remote-code "
    "--squared-relu --openai-gelu --DDP-impl";

/// Flags that Megatron-LM 0.21 no longer takes.
constexpr std::array retired_flags{"--use-custom-fsdp",
                                   "--use-legacy-models",
                                   "--checkpoint-activations",
                                   "--deepspeed",
                                   "--no-delay-grad-reduce",
                                   "--delay-param-gather",
                                   "--fp8-hybrid",
                                   "--fp8-e4m3",
                                   "--moe-use-legacy-grouped-gemm",
                                   "--no-async-tensor-model-parallel-allreduce"};

/// Variables that change time, and that a job has no key for.
constexpr std::string_view unmodelled_variables =
    "$NCCL_MIN_NCHANNELS $NCCL_MIN_CTAS $NCCL_MAX_CTAS $NCCL_NTHREADS $NCCL_BUFFSIZE $NCCL_P2P_DISABLE "
    "$NCCL_IB_DISABLE "
    "$NCCL_SHM_DISABLE $NCCL_PXN_DISABLE $NCCL_CROSS_NIC $NCCL_NET_GDR_LEVEL $NCCL_P2P_NET_CHUNKSIZE "
    "$NCCL_IB_QPS_PER_CONNECTION $NCCL_NCHANNELS_PER_NET_PEER $CUDA_LAUNCH_BLOCKING $NVTE_FLASH_ATTN $NVTE_FUSED_ATTN "
    "$NVTE_ALLOW_NONDETERMINISTIC_ALGO *_SM_MARGIN";

bool matters(const LaunchSettings::Entry& entry) {
  const std::string& name = entry.setting.key;
  if (name.starts_with('$')) return is_listed(name, unmodelled_variables);
  return name.starts_with("--") && !is_listed(name, harmless);
}

class MegatronJob {
 public:
  explicit MegatronJob(LaunchSettings& settings) : in_(settings) {}

  void read(std::string_view program) {
    read_shape();
    read_program(program);
    read_vocabulary();
    read_experts();
    read_precision();
    read_software();
    read_recompute();
    const std::string_view kind = read_optimizer_kind();
    for (const MegatronFlag& flag : megatron_flags) {
      if (!flag.kind || flag.kind == kind) read_flag(flag);
    }
    read_interleaving(kind);
    read_gradient_sync(kind);
    read_hyperparameters();
    derive_dropout(in_, "--hidden-dropout");
    in_.warn_of_unread(matters);
    read_release();
  }

 private:
  /// Gives `key` the value that a switch stands for.
  bool when(std::string_view flag, const std::string& key, Value value) {
    const bool given = in_.has(flag, key);
    if (given) in_.derive(key, std::move(value), flag);
    return given;
  }

  void read_flag(const MegatronFlag& flag) {
    if (flag.form == MegatronFlag::Form::value) {
      in_.copy(flag.flag, flag.job_key);
    } else {
      when(flag.flag, flag.job_key, flag.form == MegatronFlag::Form::switches_on);
    }
  }

  void read_shape() {
    for (const auto& [flag, key] : {std::pair{"--num-layers", "model.layers"},
                                    {"--hidden-size", "model.hidden"},
                                    {"--num-attention-heads", "model.heads"},
                                    {"--kv-channels", "model.head_dim"},
                                    {"--encoder-seq-length", "model.seq"},
                                    {"--seq-length", "model.seq"},
                                    {"--max-position-embeddings", "model.max_positions"},
                                    {"--rampup-batch-size", "batch.rampup"}}) {
      in_.copy(flag, key);
    }
    const bool gated = when("--swiglu", "model.gated_mlp", true);
    if (!in_.copy("--ffn-hidden-size", "model.ffn") && gated) {
      constexpr int multiple = 64;
      const std::int64_t width = in_.count("--hidden-size", "model.ffn") * 8 / 3 / multiple * multiple;
      if (width > 0) in_.assume("model.ffn", width, "Megatron's default with --swiglu");
    }
    if (when("--group-query-attention", "model.kv_heads", 1)) {
      in_.copy("--num-query-groups", "model.kv_heads");
    } else if (in_.has("--num-query-groups", "")) {
      in_.warn("--num-query-groups", "--num-query-groups has no effect without --group-query-attention");
    }
    when("--disable-bias-linear", "model.bias", false);
    when("--add-qkv-bias", "model.qkv_bias", true);
    when("--qk-layernorm", "model.qk_norm", true);
    when("--untie-embeddings-and-output-weights", "model.tied_embeddings", false);
    in_.copy("--normalization", "model.norm");
    if (in_.word("--position-embedding-type", "model.positions", "learned_absolute") != "learned_absolute") {
      in_.derive("model.positions", "rope", "--position-embedding-type");
    }
    when("--use-rotary-position-embeddings", "model.positions", "rope");
    when("--no-position-embedding", "model.positions", "rope");
  }

  void read_program(std::string_view program) {
    const std::string name = lower_case(split(program, '/').back());
    if (is_listed(name, "*t5* *mamba* *retro* *vlm* *vision* *hybrid*")) {
      in_.warn("", fmt::format("{} is modelled as a GPT with the same flags", name));
    }
    if (!is_listed(name, "*bert*")) return;
    const bool binary_head = !in_.has("--bert-no-binary-head", "model.pooler");
    in_.derive("model.causal", false, "");
    in_.derive("model.pooler", binary_head, "--bert-no-binary-head");
    in_.derive("model.token_types", binary_head ? 2 : 0, "--bert-no-binary-head");
  }

  void read_vocabulary() {
    in_.derive("model.vocab_multiple", default_vocab_multiple, "");
    in_.copy("--make-vocab-size-divisible-by", "model.vocab_multiple");
    const bool stated = in_.copy("--vocab-size", "model.vocab");
    if (in_.copy("--padded-vocab-size", "model.vocab") || stated || in_.has("--vocab-size", "")) return;
    const bool bert = in_.draft().find("model.causal") != nullptr;
    const std::string type =
        in_.word("--tokenizer-type", "model.vocab", bert ? "bertwordpiecelowercase" : "gpt2bpetokenizer");
    derive_vocabulary(in_, type, "--tokenizer-type");
  }

  void read_experts() {
    if (!in_.copy("--num-experts", "model.experts")) return;
    in_.copy("--moe-router-topk", "model.topk");
    in_.copy("--moe-ffn-hidden-size", "model.ffn");
    const char* dispatcher = "--moe-token-dispatcher-type";
    const std::string type = in_.word(dispatcher, "parallel.moe_dispatcher");
    if (!type.empty())
      in_.derive("parallel.moe_dispatcher", type == "allgather" ? "allgather" : "alltoall", dispatcher);
    if (type == "flex") in_.warn(dispatcher, "the flex dispatcher is modelled as alltoall");
    when("--moe-grouped-gemm", "parallel.grouped_gemm", true);
    for (const char* flag : {"--no-moe-grouped-gemm", "--disable-moe-grouped-gemm"}) {
      when(flag, "parallel.grouped_gemm", false);
    }
  }

  void read_release() {
    const auto* retired = std::ranges::find_if(retired_flags, [&](const char* flag) { return in_.has(flag, ""); });
    if (retired == retired_flags.end()) return;
    in_.assume("training.release", name_of(Release::megatron_lm_0_13),
               fmt::format("the script has {}, which 0.21 refuses", *retired));
  }

  void read_precision() {
    const std::string key = "training.precision";
    in_.derive(key, "fp32", "");
    if (when("--fp16", key, "fp16")) type_ = DType::fp16;
    if (when("--bf16", key, "bf16")) {
      if (type_ == DType::fp16) in_.reject("--bf16", "--bf16 excludes --fp16; remove one");
      type_ = DType::bf16;
    }
    for (const char* flag : {"--fp8-format", "--fp8-hybrid", "--fp8-e4m3"}) when(flag, key, "fp8");
    in_.copy_if_known("--loss-scale", "training.loss_scale");
  }

  void read_software() {
    const std::string key = "training.software";
    for (const char* flag : {"--enable-cuda-graph", "--external-cuda-graph"}) when(flag, "training.cuda_graphs", true);
    if (in_.word("--cuda-graph-impl", "training.cuda_graphs", "none") != "none") {
      in_.derive("training.cuda_graphs", true, "--cuda-graph-impl");
    }
    if (is_listed(in_.word("--attention-backend", "training.flash_attention"), "unfused local")) {
      in_.derive("training.flash_attention", false, "--attention-backend");
    }
    const bool deepspeed = in_.has("--deepspeed", key);
    if (in_.word("--transformer-impl", key) != "local" && !in_.has("--use-legacy-models", key) && !deepspeed) {
      return in_.assume(key, "te-2024", "the script runs on Transformer Engine");
    }
    in_.assume(key, deepspeed ? "megatron-deepspeed" : "megatron-2022", "the script does without Transformer Engine");
    const bool flash = in_.has("--use-flash-attn", "training.flash_attention") || in_.has("--use-flash-attn-v2", "");
    in_.derive("training.flash_attention", flash, "--use-flash-attn");
  }

  void read_recompute() {
    const std::string key = "training.recompute";
    when("--checkpoint-activations", key, "full");
    in_.copy("--recompute-granularity", key);
    const bool selective =
        when("--recompute-activations", key, "selective") || in_.word("--recompute-granularity", key) == "selective";
    const bool method = in_.has("--recompute-method", "training.recompute_method");
    const bool layers = in_.has("--recompute-num-layers", "training.recompute_layers");
    if (selective && (method || layers)) {
      in_.reject(method ? "--recompute-method" : "--recompute-num-layers",
                 "selective recomputation takes neither --recompute-method nor --recompute-num-layers; remove them");
    }
    if (!selective && in_.word("--recompute-granularity", key) == "full" && !(method && layers)) {
      in_.reject("--recompute-granularity",
                 "--recompute-granularity full needs --recompute-method and --recompute-num-layers; add both");
    }
    in_.copy("--recompute-method", "training.recompute_method");
    in_.copy("--recompute-num-layers", "training.recompute_layers");
  }

  std::string_view read_optimizer_kind() {
    const std::string key = "optimizer.kind";
    if (const std::string name = in_.word("--optimizer", key, "adam"); name != "adam") {
      in_.warn("--optimizer", fmt::format("--optimizer {} is modelled as Adam", name));
    }
    in_.derive(key, "ddp", "");
    bool distributed = when("--use-distributed-optimizer", key, "megatron");
    if (when("--use-torch-fsdp2", key, "fsdp")) {
      if (distributed)
        in_.reject("--use-torch-fsdp2", "--use-torch-fsdp2 excludes --use-distributed-optimizer; remove one");
      when("--torch-fsdp2-no-reshard-after-forward", "optimizer.sharding_strategy", "grad");
      return "fsdp";
    }
    for (const char* flag : {"--use-custom-fsdp", "--use-megatron-fsdp"}) {
      if (!in_.has(flag, key)) continue;
      // The newer flag shards everything by default, and switches the distributed optimizer on.
      const bool newer = flag == std::string_view("--use-megatron-fsdp");
      const std::string sharded =
          in_.word("--data-parallel-sharding-strategy", key, newer ? "optim_grads_params" : "no_shard");
      if (sharded == "optim") distributed = when(flag, key, "megatron");
      if (!sharded.starts_with("optim_grads")) continue;
      in_.derive(key, "fsdp", flag);
      in_.derive("optimizer.sharding_strategy", sharded == "optim_grads" ? "grad" : "full", flag);
      return "fsdp";
    }
    return distributed ? "megatron" : "ddp";
  }

  std::int64_t chunks_per_stage() {
    const std::string key = "parallel.vpp";
    const char* flag = "--num-layers-per-virtual-pipeline-stage";
    const std::int64_t per_chunk = in_.count(flag, key);
    if (per_chunk == 0) return in_.count("--num-virtual-stages-per-pipeline-rank", key, 1);
    const std::int64_t stages = in_.count("--pipeline-model-parallel-size", key, 1);
    std::int64_t places = in_.count("--num-layers", key);
    if (places == 0 || stages == 0) return 1;
    places += in_.has("--account-for-embedding-in-pipeline-split", key) +
              in_.has("--account-for-loss-in-pipeline-split", key);
    if (places % (stages * per_chunk) != 0 && in_.draft().find("parallel.pp")) {
      in_.reject(flag, fmt::format("{} is {}, but {} stages of such chunks cannot hold {} layers; use a divisor of a "
                                   "stage's layers",
                                   flag, per_chunk, stages, places));
    }
    return std::max<std::int64_t>(1, places / (stages * per_chunk));
  }

  /// Megatron overlaps sends and aligns gathers by default, but only in an interleaved pipeline.
  void read_interleaving(std::string_view kind) {
    const std::int64_t chunks = chunks_per_stage();
    const char* batched = "--no-overlap-p2p-communication";
    const bool overlaps = !in_.has(batched, "parallel.p2p_overlap");
    const bool aligns = !in_.has("--no-align-param-gather", "optimizer.align_param_gather");
    if (chunks <= 1) return;
    if (!overlaps && in_.count("--pipeline-model-parallel-size", "") == 2) {
      in_.reject(batched, fmt::format("with {}, Megatron-LM interleaves only more than 2 stages; remove it", batched));
    }
    in_.derive("parallel.vpp", chunks, "--num-layers-per-virtual-pipeline-stage");
    in_.derive("parallel.p2p_overlap", overlaps, batched);
    if (kind == "megatron") in_.derive("optimizer.align_param_gather", aligns, "--no-align-param-gather");
  }

  void read_gradient_sync(std::string_view kind) {
    const std::string key = kind == "megatron" ? "optimizer.grad_reduce_in_fp32" : "optimizer.grad_sync_dtype";
    const bool narrow = in_.has("--grad-reduce-in-bf16", key) && type_ == DType::bf16;
    const bool wide_by_default = type_ == DType::bf16 && in_.word("--main-grads-dtype", key, "fp32") == "fp32";
    const bool wide = (in_.has("--accumulate-allreduce-grads-in-fp32", key) || wide_by_default) && !narrow;
    if (kind != "fsdp" && in_.has("--ddp-num-buckets", "") && in_.has("--ddp-bucket-size", "")) {
      in_.reject("--ddp-num-buckets", "--ddp-num-buckets excludes --ddp-bucket-size; remove one");
    }
    const char* cause = narrow ? "--grad-reduce-in-bf16" : "--bf16";
    if (kind == "megatron") {
      in_.derive(key, wide, cause);
      for (const char* flag : {"--no-delay-grad-reduce", "--disable-align-grad-reduce"}) {
        when(flag, "optimizer.delay_grad_reduce", false);
      }
      when("--delay-param-gather", "optimizer.align_param_gather", true);
      return;
    }
    const DType type = wide ? DType::fp32 : type_;
    in_.derive(key, name_of(type), cause);
    if (kind == "ddp") read_replicated_buckets(type);
  }

  void read_replicated_buckets(DType type) {
    if (in_.has("--overlap-param-gather", "")) {
      in_.reject("--overlap-param-gather", "--overlap-param-gather needs --use-distributed-optimizer; add that");
    }
    const bool overlaps = in_.has("--overlap-grad-reduce", "optimizer.overlap_grad_sync");
    in_.derive("optimizer.overlap_grad_sync", overlaps, "--overlap-grad-reduce");
    const Setting* size = in_.find("--ddp-bucket-size", "optimizer.bucket_cap_mb");
    if (!size) return;
    if (!overlaps) in_.warn("--ddp-bucket-size", "--ddp-bucket-size has no effect without --overlap-grad-reduce");
    const std::int64_t elements = size->integer(1, std::int64_t{1} << 40);
    in_.derive("optimizer.bucket_cap_mb", static_cast<double>(elements * bytes_of(type)) / mebibyte,
               "--ddp-bucket-size");
  }

  void read_hyperparameters() {
    in_.derive("optimizer.max_grad_norm", 1, "");
    in_.derive("optimizer.weight_decay", default_weight_decay, "");
    in_.copy_if_known("--clip-grad", "optimizer.max_grad_norm");
    in_.copy_if_known("--weight-decay", "optimizer.weight_decay");
    in_.copy_if_known("--lr", "optimizer.lr");
    in_.copy_if_known("--adam-eps", "optimizer.eps");
    const Setting* first = in_.find("--adam-beta1", "");
    const Setting* second = in_.find("--adam-beta2", "");
    if (!first && !second) return;
    const auto betas = Hyperparameters{}.betas;
    in_.derive("optimizer.betas",
               Value::List{first ? first->number(0, 1) : betas[0], second ? second->number(0, 1) : betas[1]},
               first ? "--adam-beta1" : "--adam-beta2");
  }

  LaunchSettings& in_;
  DType type_ = DType::fp32;
};

}  // namespace

JobDraft draft_of_megatron_flags(LaunchSettings settings, std::string_view program) {
  MegatronJob(settings).read(program);
  return std::move(settings).finish(Framework::megatron_lm, "--*");
}

bool is_megatron_switch(std::string_view flag) {
  return is_listed(flag,
                   "--no-* --use-* --disable-* --overlap-* --untie-* --log-throughput --mock-data --bf16 --fp16 "
                   "--swiglu --sequence-parallel --group-query-attention --tp-comm-overlap --moe-grouped-gemm "
                   "--recompute-activations --grad-reduce-in-bf16 *=*");
}

}  // namespace stepcast
