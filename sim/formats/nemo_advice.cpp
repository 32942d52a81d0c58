#include <algorithm>

#include "sim/formats/nemo_keys.hpp"
#include "sim/formats/spelling.hpp"
#include "sim/job/options.hpp"

namespace stepcast::spelling {
namespace {

/// Whether the replicated optimizer can reduce during the backward pass, under O2.
bool can_reduce_early(const Job& job) {
  return job.parallel.pp == 1 && !job.parallel.sequence_parallel && job.training.precision != Precision::fp32;
}

bool has_smaller_groups(const Job& job) {
  const double size = get_option(job, "optimizer.distributed_size").number();
  return size > 0 && size != job.replica_count();
}

void spell_optimizer(const Job& job, Spellings& out) {
  const std::string_view kind = job.optimizer.name();
  for (const std::string name : nemo_apex_options) {
    if (kind != "nemo-adam") break;
    const bool implied = name == "distributed_size" && !has_smaller_groups(job);
    out.push_back(
        {"optimizer." + name, "model.optim." + name, only_if(!implied, stated_option(job, "optimizer." + name))});
  }
  restate(out, "model.optim.distributed_size", split_keys);
  // Apex overlaps gradients by default, but NeMo's own check reads an absent key as false.
  if (kind == "megatron" ? is_on(job, "optimizer.overlap_param_gather") : is_on(job, "optimizer.overlap_param_sync")) {
    restate(out, "model.optim.overlap_grad_sync", "optimizer.* parallel.* batch.* training.*", false);
  }
  if (kind == "megatron") {
    const DType type = is_on(job, "optimizer.grad_reduce_in_fp32") ? DType::fp32 : DType::bf16;
    out.push_back({"optimizer.grad_reduce_in_fp32", "model.optim.grad_sync_dtype", name_of(type)});
  }
  if (kind == "ddp") {
    out.push_back({"optimizer.overlap_grad_sync", can_reduce_early(job) ? "model.async_grad_allreduce" : "",
                   is_on(job, "optimizer.overlap_grad_sync")});
  }
  if (kind != "fsdp") return;
  // This one takes Lightning's names of precisions.
  const Value type = get_option(job, "optimizer.grad_sync_dtype");
  std::ranges::find(out, "model.fsdp_grad_reduce_dtype", &Spelling::name)->value =
      type == "bf16" ? type : Value(type == "fp16" ? 16 : 32);
}

void add_optimizer_rules(RuleList& rules, const Job& own, bool o2) {
  if (own.optimizer.name() == "nemo-adam") {
    rules.require("NeMo takes overlap_param_sync only with overlap_grad_sync", [=](const Job& job) {
      return !is_on(job, "optimizer.overlap_param_sync") || is_on(job, "optimizer.overlap_grad_sync");
    });
    rules.require("NeMo needs contiguous_grad_buffer under megatron_amp_O2",
                  [=](const Job& job) { return !o2 || is_on(job, "optimizer.contiguous_grad_buffer"); });
    rules.require(
        "NeMo cuts the optimizer's groups from all ranks, which is wrong under tensor or pipeline parallelism",
        [=](const Job& job) {
          const bool cut = has_smaller_groups(job) || is_on(job, "optimizer.distribute_within_nodes");
          return !cut || job.replica_count() == job.cluster.gpus;
        });
    if (own.training.release == Release::nemo_2_3) {
      rules.keep("NeMo has distributed_size only from 2.5", "optimizer.distributed_size");
    }
  }
  if (own.optimizer.name() == "ddp" && !o2) {
    rules.keep("without megatron_amp_O2, NeMo reduces all gradients after the backward pass", "optimizer.*");
  }
  if (own.optimizer.name() == "ddp") {
    rules.require("NeMo reduces after the backward pass under pipeline or sequence parallelism",
                  [=](const Job& job) { return !is_on(job, "optimizer.overlap_grad_sync") || can_reduce_early(job); });
  }
  rules.require("NeMo refuses hybrid sharding", [=](const Job& job) {
    return job.optimizer.name() != "fsdp" || get_option(job, "optimizer.sharding_strategy") != "hybrid";
  });
  constexpr std::string_view with_step = "model.optim.overlap_param_gather_with_optimizer_step";
  rules.fixes(with_step, "optimizer.overlap_* optimizer.bucket_size");
  rules.needs(with_step, "an interleaved pipeline", [](const Job& job) { return job.parallel.vpp > 1; });
}

void add_layout_rules(RuleList& rules, const Job& own, bool o2, bool on_core) {
  if (own.training.release != Release::nemo_2_3) {
    rules.require("NeMo interleaves only up to 2.3; name that with --set training.release=nemo-2.3",
                  [](const Job& job) { return job.parallel.vpp == 1; });
  }
  if (!o2) rules.keep("NeMo needs megatron_amp_O2 for that", "parallel.vpp parallel.ep");
  if (!on_core) {
    rules.keep("NeMo needs mcore_gpt for that", "parallel.cp parallel.ep");
    rules.require("NeMo needs mcore_gpt to give the embedding and the loss a layer's place",
                  [](const Job& job) { return !splits_with_embedding_and_loss(job); });
  }
  rules.fixes("model.use_loss_mask", "parallel.sequence_parallel");
  if (own.optimizer.name() == "fsdp") rules.fixes("model.fsdp_sharded_checkpoint", "parallel.tp");
  rules.fixes("model.num_layers_in_first_pipeline_stage model.num_layers_in_last_pipeline_stage model.cpu_offloading",
              pipeline_keys);
  rules.fixes("model.use_tp_pp_dp_mapping model.expert_tensor_parallel_size", "parallel.*");
  rules.fixes("model.hierarchical_context_parallel_sizes", "parallel.cp");
  rules.fixes("model.microbatch_group_size_per_vp_stage", "batch.* parallel.tp parallel.pp parallel.vpp parallel.cp");
  rules.needs("model.overlap_p2p_comm_warmup_flush", "an interleaved pipeline whose sends overlap",
              [](const Job& job) { return job.parallel.p2p_overlap; });
  rules.fixes(
      "model.cpu_offloading model.enable_cuda_graph model.moe_layer_recompute model.recompute_modules "
      "model.num_micro_batches_with_partial_activation_checkpoints model.activations_checkpoint_layers_per_pipeline",
      "training.recompute*");
}

}  // namespace

Spellings nemo_spellings(const Job& job) {
  Spellings out;
  for (const NemoKey& key : nemo_keys) {
    if (!key.kind || key.kind == job.optimizer.name())
      out.push_back({key.job_key, std::string(key.path), stated_option(job, key.job_key)});
  }
  restate(out, "model.sequence_parallel model.ub_tp_comm_overlap", "parallel.tp parallel.sequence_parallel", false);
  restate(out, "model.overlap_p2p_comm", pipeline_keys, false);
  out.push_back({"parallel.p2p_overlap", "model.batch_p2p_comm", !job.parallel.p2p_overlap, pipeline_keys, true});
  for (const char* name : nemo_split_keys) {
    out.push_back({"parallel.pp", name, splits_with_embedding_and_loss(job), pipeline_keys, false});
  }
  out.push_back(
      {"parallel.moe_dispatcher", "model.moe_token_dispatcher_type", get_option(job, "parallel.moe_dispatcher")});
  out.push_back({"parallel.grouped_gemm", "model.moe_grouped_gemm", job.parallel.grouped_gemm});
  spell_recompute(job,
                  {"model.activations_checkpoint_granularity", "model.activations_checkpoint_method",
                   "model.activations_checkpoint_num_layers"},
                  out);
  spell_optimizer(job, out);
  return out;
}

FrameworkRules nemo_rules(const Job& own, const LaunchFile& file, bool has_file) {
  RuleList rules(own, file);
  const bool o2 = has_file ? !rules.given("model.megatron_amp_o2").empty() && own.optimizer.name() != "fsdp"
                           : own.training.precision != Precision::fp32;
  rules.add_core_rules("model.override_vocab_size");
  add_optimizer_rules(rules, own, o2);
  add_layout_rules(rules, own, o2, !has_file || !rules.given("model.mcore_gpt").empty());
  return std::move(rules).take(
      [could = own.optimizer.name() == "ddp" && can_reduce_early(own)](const Job& job, Edits& edits) {
        if (could && !can_reduce_early(job)) edits.emplace_back("optimizer.overlap_grad_sync", false);
      });
}

}  // namespace stepcast::spelling
