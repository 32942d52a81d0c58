#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <utility>

#include "sim/base/text.hpp"
#include "sim/formats/megatron/megatron.hpp"

namespace stepcast::formats::megatron {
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
    in_.derive("model.vocab_multiple", default_vocab_multiple, "");
    in_.derive("training.precision", "fp32", "");
    table().read(in_, read_optimizer_kind());
    read_shape();
    read_program(program);
    read_vocabulary();
    read_software();
    check_flags();
    read_hyperparameters();
    derive_dropout(in_, "--hidden-dropout");
    in_.warn_of_unread(matters);
    read_release();
  }

 private:
  void read_shape() {
    if (in_.draft().find("model.gated_mlp") && !in_.draft().find("model.ffn")) {
      constexpr int multiple = 64;
      const std::int64_t width = in_.count("--hidden-size", "model.ffn") * 8 / 3 / multiple * multiple;
      if (width > 0) in_.assume("model.ffn", width, "Megatron's default with --swiglu");
    }
    if (in_.when("--group-query-attention", "model.kv_heads", 1)) {
      in_.copy("--num-query-groups", "model.kv_heads");
    } else if (in_.has("--num-query-groups", "")) {
      in_.warn("--num-query-groups", "--num-query-groups has no effect without --group-query-attention");
    }
    if (in_.word("--position-embedding-type", "model.positions", "learned_absolute") != "learned_absolute") {
      in_.derive("model.positions", "rope", "--position-embedding-type");
    }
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
    if (in_.draft().find("model.vocab") || in_.has("--vocab-size", "")) return;
    const bool bert = in_.draft().find("model.causal") != nullptr;
    const std::string type =
        in_.word("--tokenizer-type", "model.vocab", bert ? "bertwordpiecelowercase" : "gpt2bpetokenizer");
    derive_vocabulary(in_, type, "--tokenizer-type");
  }

  void read_release() {
    const auto* retired = std::ranges::find_if(retired_flags, [&](const char* flag) { return in_.has(flag, ""); });
    if (retired == retired_flags.end()) return;
    in_.assume("training.release", name_of(Release::megatron_lm_0_13),
               fmt::format("the script has {}, which 0.21 refuses", *retired));
  }

  void read_software() {
    const std::string key = "training.software";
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

  void check_flags() {
    if (in_.has("--fp16", "") && in_.has("--bf16", "")) in_.reject("--bf16", "--bf16 excludes --fp16; remove one");
    const std::string granularity = in_.word("--recompute-granularity", "");
    const bool selective = in_.has("--recompute-activations", "") || granularity == "selective";
    const bool method = in_.has("--recompute-method", "");
    const bool layers = in_.has("--recompute-num-layers", "");
    if (selective && (method || layers)) {
      in_.reject(method ? "--recompute-method" : "--recompute-num-layers",
                 "selective recomputation takes neither --recompute-method nor --recompute-num-layers; remove them");
    }
    if (!selective && granularity == "full" && !(method && layers)) {
      in_.reject("--recompute-granularity",
                 "--recompute-granularity full needs --recompute-method and --recompute-num-layers; add both");
    }
  }

  std::string_view read_optimizer_kind() {
    const std::string key = "optimizer.kind";
    if (const std::string name = in_.word("--optimizer", key, "adam"); name != "adam") {
      in_.warn("--optimizer", fmt::format("--optimizer {} is modelled as Adam", name));
    }
    in_.derive(key, "ddp", "");
    bool distributed = in_.when("--use-distributed-optimizer", key, "megatron");
    if (in_.when("--use-torch-fsdp2", key, "fsdp")) {
      if (distributed)
        in_.reject("--use-torch-fsdp2", "--use-torch-fsdp2 excludes --use-distributed-optimizer; remove one");
      in_.when("--torch-fsdp2-no-reshard-after-forward", "optimizer.sharding_strategy", "grad");
      return "fsdp";
    }
    for (const char* flag : {"--use-custom-fsdp", "--use-megatron-fsdp"}) {
      if (!in_.has(flag, key)) continue;
      // The newer flag shards everything by default, and switches the distributed optimizer on.
      const bool newer = flag == std::string_view("--use-megatron-fsdp");
      const std::string sharded =
          in_.word("--data-parallel-sharding-strategy", key, newer ? "optim_grads_params" : "no_shard");
      if (sharded == "optim") distributed = in_.when(flag, key, "megatron");
      if (!sharded.starts_with("optim_grads")) continue;
      in_.derive(key, "fsdp", flag);
      in_.derive("optimizer.sharding_strategy", sharded == "optim_grads" ? "grad" : "full", flag);
      return "fsdp";
    }
    return distributed ? "megatron" : "ddp";
  }

  void read_hyperparameters() {
    in_.derive("optimizer.max_grad_norm", 1, "");
    in_.derive("optimizer.weight_decay", default_weight_decay, "");
    in_.copy_if_known("--loss-scale", "training.loss_scale");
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
};

}  // namespace

JobDraft draft_of_flags(LaunchSettings settings, std::string_view program) {
  MegatronJob(settings).read(program);
  return std::move(settings).finish("megatron", "--*");
}

}  // namespace stepcast::formats::megatron
