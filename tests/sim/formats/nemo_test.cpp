#include <doctest/doctest.h>

#include "sim/model/tensors.hpp"
#include "sim/optimizers/adam/adam.hpp"
#include "sim/optimizers/megatron/megatron.hpp"
#include "tests/sim/formats/read_job.hpp"

namespace stepcast::testing {
namespace {

ReadJob nemo(const std::vector<std::string>& overrides = {}) {
  return read_job(example("nemo-gpt-5b.yaml"), overrides);
}

std::string error_with(const std::vector<std::string>& overrides) {
  return error_reading(example("nemo-gpt-5b.yaml"), overrides);
}

TEST_CASE("a NeMo file gives the whole job") {
  const auto [draft, job, notes] = nemo();
  CHECK(draft.framework == "nemo");
  CHECK(parameter_count(job) == 5'047'558'144);
  CHECK(job.cluster.gpus == 128);
  CHECK(job.micro_batches() == 4);
  CHECK(job.optimizer.name() == "nemo-adam");
  CHECK(job.optimizer.as<BucketOptions>().bucket_cap_mb == 700);
  CHECK(job.optimizer.hyper.max_grad_norm == 1);
  check_mentions(notes.assumptions, {"model.vocab is 50257", "nemo-2.5"});
  CHECK(notes.warnings.empty());
}

TEST_CASE("overrides apply before interpolations") {
  CHECK(nemo({"model.hidden_size=2048"}).job.model.ffn == 8192);
  CHECK(nemo({"training.trainer.num_nodes=2"}).job.cluster.gpus == 16);
  CHECK(nemo({"~model.optim.bucket_cap_mb"}).job.optimizer.as<BucketOptions>().bucket_cap_mb == 100);
  CHECK(nemo({"+model.activation=fast-swiglu"}).job.model.gated_mlp);
  CHECK(nemo({"model.optim.pipeline_size=3", "optimizer.bucket_cap_mb=9"})
            .job.optimizer.as<ApexOptions>()
            .pipeline_size == 3);
  check_mentions(error_with({"model.optim.bucket_cap=9"}), {"did you mean model.optim.bucket_cap_mb?"});
}

TEST_CASE("interpolations resolve as OmegaConf's do") {
  const auto layers = [](const std::string& text) { return nemo({"model.num_layers=" + text}).job.model.layers; };
  CHECK(layers("${sum:${training.model.num_attention_heads},-2}") == 30);
  CHECK(layers("${..trainer.devices}") == 8);
  CHECK(layers("1${.micro_batch_size}") == 14);
  CHECK(layers("${oc.decode:${oc.env:DEPTH,6}}") == 6);
  CHECK(nemo({"model.num_layers=${oc.env:DEPTH,6}", "DEPTH=12"}).job.model.layers == 12);
  check_mentions(error_with({"model.num_layers=???"}), {"model.num_layers cannot be known", "--set model.layers="});
  check_mentions(error_with({"model.num_layers=${depth}"}), {"--set depth="});
  check_mentions(error_with({"model.num_layers=${.num_layers}"}), {"refers to itself"});
}

TEST_CASE("Megatron-core's optimizer ignores bucket_cap_mb, and the size in force is named") {
  for (const char* choice : {"model.optim.name=mcore_distributed_optim", "optimizer.kind=megatron"}) {
    const ReadJob read = nemo({choice, "model.optim.bucket_cap_mb=400"});
    check_mentions(read.notes.warnings,
                   {"bucket_cap_mb: 400 has no effect; the size in force is 128,000,000 elements"});
    CHECK(read.job.optimizer.as<MegatronOptions>().overlap_param_gather);
    CHECK(read.job.optimizer.as<MegatronOptions>().grad_reduce_in_fp32);
  }
  check_mentions(error_with({"optimizer.kind=megatron", "model.optim.ddp_bucket_size=True"}),
                 {"is true", "whole number"});
}

TEST_CASE("NeMo's other optimizers, recomputation and FP8 are read") {
  const std::string plain = "model.optim.name=fused_adam";
  CHECK(nemo({plain}).job.optimizer.as<BucketOptions>().overlap_grad_sync);
  CHECK_FALSE(nemo({plain, "+model.async_grad_allreduce=false"}).job.optimizer.as<BucketOptions>().overlap_grad_sync);
  CHECK(nemo({plain, "+model.fsdp=true", "model.fsdp_grad_reduce_dtype=bf16"}).job.optimizer.name() == "fsdp");
  const Training training = nemo({"+model={fp8: true, fp8_hybrid: true, activations_checkpoint_granularity: full, "
                                  "activations_checkpoint_method: block, activations_checkpoint_num_layers: 3}"})
                                .job.training;
  CHECK(training.precision == Precision::fp8);
  CHECK(training.recompute_method == RecomputeMethod::block);
  CHECK(training.recompute_layers == 3);
}

TEST_CASE("a NeMo setting is modelled, refused or named") {
  check_mentions(
      nemo({"+model.cpu_offloading=true", "+model.sharp=false", "+model.bias_activation_fusion=false"}).notes.warnings,
      {"memory: model.bias_activation_fusion, model.cpu_offloading"});
  CHECK(nemo({"+model.hidden_dropout=0"}).job.training.dropout == false);
  CHECK(nemo({"+model.hidden_dropout=0.1"}).job.training.dropout == true);
  check_mentions(error_with({"+trainer.accumulate_grad_batches=2"}), {"must be 1"});
  check_mentions(error_with({"+model.fp8=true"}), {"needs a format"});
  check_mentions(error_with({"+model.fsdp=true"}), {"excludes distributed_fused_adam"});
  check_mentions(error_with({"+model.num_query_groups=8", "model.mcore_gpt=false"}), {"needs model.mcore_gpt"});
  check_mentions(error_with({"+model.activations_checkpoint_granularity=full"}), {"set both"});
  check_mentions(error_with({"model.tensor_model_parallel_size=3"}), {"input:3", "multiple of parallel.tp"});
}

TEST_CASE("a vocabulary that the file does not settle is asked for") {
  const std::string tokenizer = "model.tokenizer.type=meta-llama/Meta-Llama-3-8B";
  check_mentions(error_with({tokenizer}), {"config.json", "--set model.vocab="});
  check_mentions(error_with({"model.tokenizer.type=null"}), {"--set model.vocab="});
  CHECK(nemo({tokenizer, "model.vocab=128256"}).job.model.vocab == 128256);
  CHECK(nemo({tokenizer, "+model.override_vocab_size=128256"}).job.model.vocab == 128256);
}

TEST_CASE("a NeMo file has NeMo's defaults and names") {
  CHECK(nemo({"~model.transformer_engine"}).job.training.software == Software::megatron_2022);
  const std::string core = "model.optim.name=mcore_distributed_optim";
  CHECK_FALSE(
      nemo({core, "+model.optim.align_grad_reduce=false"}).job.optimizer.as<MegatronOptions>().delay_grad_reduce);
  const ReadJob misnamed = nemo({core, "+model.optim.delay_grad_reduce=false"});
  CHECK(misnamed.job.optimizer.as<MegatronOptions>().delay_grad_reduce);
  check_mentions(misnamed.notes.warnings, {"NeMo reads align_grad_reduce"});
  CHECK(nemo({"model.pipeline_model_parallel_size=4", "model.virtual_pipeline_model_parallel_size=2"})
            .job.training.release == Release::nemo_2_3);
  CHECK(nemo({"+model.nemo_version=2.0.0"}).job.training.release == Release::nemo_2_3);
}

TEST_CASE("NeMo files merge into one configuration, and a checkpoint's is read too") {
  const ScratchFolder folder;
  const std::vector<std::string> files{source_folder() / "examples/nemo-gpt-5b.yaml",
                                       folder.write("wide.yaml", "model: {hidden_size: 8192, micro_batch_size: 1}")};
  Notes notes;
  const Job job = resolve(read_job_inputs(files, {}), notes, {.topology = false});
  CHECK(job.model.ffn == 32768);
  CHECK(job.optimizer.name() == "nemo-adam");
  CHECK(read_job("{num_layers: 2, hidden_size: 64, num_attention_heads: 4, encoder_seq_length: 16}", {"model.vocab=8"})
            .job.model.seq == 16);
}

}  // namespace
}  // namespace stepcast::testing
