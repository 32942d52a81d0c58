#include <cmath>

#include "sim/base/units.hpp"
#include "sim/formats/megatron_flags.hpp"
#include "sim/formats/spelling.hpp"
#include "sim/job/options.hpp"

namespace stepcast::spelling {
namespace {

void spell_pipeline(const Job& job, const LaunchFile& file, Spellings& out) {
  const Parallel& split = job.parallel;
  const bool interleaved = split.vpp > 1;
  const bool padded = splits_with_embedding_and_loss(job);
  const int per_chunk = (job.model.layers + (padded ? 2 : 0)) / (split.pp * split.vpp);
  // Megatron takes only one of the two, so the advice keeps to the script's own.
  const char* by_count = "--num-virtual-stages-per-pipeline-rank";
  if (file.settings.contains(by_count)) {
    out.push_back({"parallel.vpp", by_count, only_if(interleaved, split.vpp), pipeline_keys});
  } else {
    out.push_back(
        {"parallel.vpp", "--num-layers-per-virtual-pipeline-stage", only_if(interleaved, per_chunk), pipeline_keys});
  }
  out.push_back({"parallel.pp", "--account-for-embedding-in-pipeline-split", only_if(padded), pipeline_keys});
  out.push_back({"parallel.pp", "--account-for-loss-in-pipeline-split", only_if(padded), pipeline_keys});
  if (!interleaved) {
    // Megatron switches both off by itself.
    out.push_back({"parallel.p2p_overlap"});
    out.push_back({"optimizer.align_param_gather"});
    return;
  }
  out.push_back({"parallel.p2p_overlap", "--no-overlap-p2p-communication", only_if(!split.p2p_overlap), pipeline_keys});
  if (job.optimizer.name() != "megatron") return;
  out.push_back({"optimizer.align_param_gather", "--no-align-param-gather",
                 only_if(!is_on(job, "optimizer.align_param_gather")), pipeline_keys});
}

void spell_gradients(const Job& job, Spellings& out) {
  const bool sharded = job.optimizer.name() == "megatron";
  const char* key = sharded ? "optimizer.grad_reduce_in_fp32" : "optimizer.grad_sync_dtype";
  const bool wide =
      sharded ? is_on(job, "optimizer.grad_reduce_in_fp32") : get_option(job, "optimizer.grad_sync_dtype") == "fp32";
  const DType type = job.training.model_type();
  const char* widens = "--accumulate-allreduce-grads-in-fp32";
  if (type == DType::bf16) out.push_back({key, "--grad-reduce-in-bf16", only_if(!wide)});
  if (type == DType::bf16 && !wide) out.push_back({key, widens, Value(), key});
  if (type == DType::fp16) out.push_back({key, widens, only_if(wide)});
  if (job.optimizer.name() != "ddp") return;
  const bool by_size = get_option(job, "optimizer.num_buckets").is_null();
  const auto elements = std::llround(get_option(job, "optimizer.bucket_cap_mb").number() * mebibyte / (wide ? 4 : 2));
  out.push_back({"optimizer.bucket_cap_mb", "--ddp-bucket-size", only_if(by_size, elements),
                 is_on(job, "optimizer.overlap_grad_sync") ? split_keys : "", default_megatron_bucket_size(job)});
}

void spell_experts(const Job& job, Spellings& out) {
  const bool grouped = job.parallel.grouped_gemm;
  const bool grouped_by_default = job.training.release.value_or(Release::megatron_lm_0_21) == Release::megatron_lm_0_21;
  const char* key = "parallel.grouped_gemm";
  out.push_back({"parallel.moe_dispatcher", "--moe-token-dispatcher-type", get_option(job, "parallel.moe_dispatcher")});
  if (!grouped || !grouped_by_default) out.push_back({key, "--moe-grouped-gemm", only_if(grouped), key});
  if (grouped_by_default) out.push_back({key, "--no-moe-grouped-gemm", only_if(!grouped), key});
  if (grouped) out.push_back({key, "--disable-moe-grouped-gemm", Value(), key});
}

/// Other names for a setting, which would win over the one that the advice gives.
void spell_rivals(const Job& job, Spellings& out) {
  for (const char* flag : {"--recompute-activations", "--checkpoint-activations"}) {
    out.push_back({"training.recompute", flag, Value(), "training.recompute*"});
  }
  if (job.optimizer.name() == "megatron" && is_on(job, "optimizer.delay_grad_reduce")) {
    out.push_back(
        {"optimizer.delay_grad_reduce", "--disable-align-grad-reduce", Value(), "optimizer.delay_grad_reduce"});
  }
}

void add_optimizer_rules(RuleList& rules) {
  constexpr std::string_view instances = "optimizer.num_distributed_optimizer_instances";
  constexpr std::string_view gradient_type = "optimizer.grad_reduce_in_fp32 optimizer.grad_sync_dtype";
  rules.needs("--overlap-param-gather-with-optimizer-step", "both overlaps and an interleaved pipeline",
              [](const Job& job) {
                return is_on(job, "optimizer.overlap_param_gather") && is_on(job, "optimizer.overlap_grad_reduce") &&
                       job.parallel.vpp > 1;
              });
  // It reduces each chunk in one call.
  rules.fixes("--overlap-param-gather-with-optimizer-step", "optimizer.bucket_size");
  rules.fixes("--save-params-interval --freeze-all-layers", "optimizer.overlap_param_gather");
  rules.fixes(
      "--ddp-reduce-scatter-with-fp32-accumulation --expert-num-distributed-optimizer-instances --sharp-enabled-group "
      "*-num-weight-shards",
      instances);
  rules.fixes("--ddp-reduce-scatter-with-fp32-accumulation --ddp-param-name-patterns-for-fp32-local-accumulation",
              gradient_type);
  if (rules.word("--main-grads-dtype") == "bf16") rules.fixes("--main-grads-dtype", gradient_type);
  if (const std::string name = rules.word("--optimizer"); name != "adam" && name != "sgd") {
    rules.fixes("--optimizer", instances);
  }
  // Releases that have these lack the flags that replaced them.
  rules.fixes("--no-delay-grad-reduce --delay-param-gather",
              "optimizer.delay_grad_reduce optimizer.align_param_gather parallel.vpp");
  // FSDP has buckets, overlaps and gradient types of its own.
  rules.fixes("--use-megatron-fsdp --use-custom-fsdp --use-torch-fsdp2", "optimizer.* parallel.pp");
  rules.needs("--use-megatron-fsdp --use-custom-fsdp",
              "a multiple of its optimizer instances as the data-parallel size",
              [copies = rules.count("--num-distributed-optimizer-instances", 1)](const Job& job) {
                return job.optimizer.name() == "megatron" || job.replica_count() % copies == 0;
              });
}

void add_layout_rules(RuleList& rules) {
  rules.fixes(
      "--pipeline-model-parallel-layout --decoder-first-pipeline-num-layers "
      "--decoder-last-pipeline-num-layers --hybrid-layer-pattern --hybrid-override-pattern --moe-num-hash-layers",
      pipeline_keys);
  rules.fixes(
      "--use-tp-pp-dp-mapping --use-mp-args-from-checkpoint-args --expert-tensor-parallel-size *-num-weight-shards "
      "*-num-sequence-shards --experimental-attention-variant --moe-megakernel-backend --wide-residual "
      "--batch-invariant-mode --enable-mhc-connections",
      "parallel.*");
  rules.fixes("--hierarchical-context-parallel-sizes --max-seqlen-per-dp-cp-rank", "parallel.cp");
  rules.fixes(
      "--step-batch-size-schedule --microbatch-group-size-per-virtual-pipeline-stage --dynamic-context-parallel "
      "--hybrid-context-parallel --sequence-packing-scheduler --use-varlen-dataset",
      "batch.* parallel.tp parallel.pp parallel.vpp parallel.cp");
  if (rules.word("--ckpt-format") == "torch_dcp") rules.fixes("--ckpt-format", "parallel.tp");
  rules.needs("--overlap-p2p-communication-warmup-flush", "an interleaved pipeline whose sends overlap",
              [](const Job& job) { return job.parallel.p2p_overlap; });
  rules.needs("--overlap-moe-expert-parallel-comm", "expert parallelism, and any pipeline interleaved",
              [](const Job& job) { return job.parallel.ep > 1 && (job.parallel.pp == 1 || job.parallel.vpp > 1); });
  if (rules.word("--moe-token-dispatcher-type") == "flex") {
    rules.needs("--moe-token-dispatcher-type", "tensor or expert parallelism to be flex",
                [](const Job& job) { return job.parallel.tp * job.parallel.ep > 1; });
  }
  rules.needs("--eval-global-batch-size --eval-micro-batch-size", "whole micro-batches in an evaluation step",
              [global = rules.count("--eval-global-batch-size"),
               micro = rules.count("--eval-micro-batch-size")](const Job& job) {
                const std::int64_t round = (micro > 0 ? micro : job.batch.micro) * job.data_parallel_size();
                return round > 0 && (global > 0 ? global : job.batch.global) % round == 0;
              });
}

void add_recompute_rules(RuleList& rules) {
  rules.fixes(
      "--recompute-modules --moe-layer-recompute --moe-shortcut-connection --fine-grained-activation-offloading "
      "--overlap-moe-expert-parallel-comm --cpu-offloading-num-layers --enable-cuda-graph --external-cuda-graph",
      "training.recompute*");
  if (const std::string graphs = rules.word("--cuda-graph-impl"); graphs != "none" && graphs != "full_iteration") {
    rules.fixes("--cuda-graph-impl", "training.recompute*");
  }
  rules.fixes("--cpu-offloading-num-layers", pipeline_keys);
  rules.needs("--distribute-saved-activations", "full recomputation, and tensor without sequence parallelism",
              [](const Job& job) {
                return job.training.recompute == Recompute::full && job.parallel.tp > 1 &&
                       !job.parallel.sequence_parallel;
              });
}

}  // namespace

Spellings megatron_spellings(const Job& job, const LaunchFile& file) {
  Spellings out;
  for (const MegatronFlag& flag : megatron_flags) {
    if (flag.kind && flag.kind != job.optimizer.name()) continue;
    Value value = stated_option(job, flag.job_key);
    if (flag.form != MegatronFlag::Form::value)
      value = only_if(value == Value(flag.form == MegatronFlag::Form::switches_on));
    out.push_back({flag.job_key, std::string(flag.flag), std::move(value)});
  }
  restate(out, "--sequence-parallel --tp-comm-overlap", "parallel.tp parallel.sequence_parallel");
  restate(out, "--global-batch-size", batch_keys, std::int64_t{job.batch.micro} * job.data_parallel_size());
  spell_experts(job, out);
  spell_recompute(job, {"--recompute-granularity", "--recompute-method", "--recompute-num-layers"}, out);
  spell_pipeline(job, file, out);
  spell_gradients(job, out);
  spell_rivals(job, out);
  return out;
}

FrameworkRules megatron_rules(const Job& own, const LaunchFile& file) {
  RuleList rules(own, file);
  rules.add_core_rules("--padded-vocab-size");
  add_optimizer_rules(rules);
  add_layout_rules(rules);
  add_recompute_rules(rules);
  constexpr std::string_view fsdp_flags = "--use-megatron-fsdp --use-custom-fsdp --use-torch-fsdp2";
  rules.needs(fsdp_flags, "CUDA_DEVICE_MAX_CONNECTIONS above 1, or unset",
              [](const Job& job) { return job.env.cuda_device_max_connections != 1; });
  const bool starts_overlapping = own.parallel.vpp == 1 && rules.given("--no-overlap-p2p-communication").empty();
  const bool keeps_queues = !rules.given(fsdp_flags).empty();
  return std::move(rules).take([=](const Job& job, Edits& edits) {
    if (starts_overlapping && job.parallel.vpp > 1) edits.emplace_back("parallel.p2p_overlap", true);
    if (keeps_queues) std::erase_if(edits, [](const auto& edit) { return edit.first.starts_with("env."); });
  });
}

}  // namespace stepcast::spelling
