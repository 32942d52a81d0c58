#include <doctest/doctest.h>
#include <fmt/core.h>

#include "sim/analysis/dense_rival.hpp"
#include "sim/base/document.hpp"
#include "sim/cluster/cluster_file.hpp"
#include "sim/cost/kernel_cost.hpp"
#include "sim/engine/simulator.hpp"
#include "sim/job/hardware.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/jobs.hpp"

namespace stepcast::testing {
namespace {

using doctest::Approx;

Job gpt(std::string_view topology, std::string_view training, std::string_view rest = "optimizer: {kind: none}") {
  return job_from(fmt::format(R"(
model: {{layers: 4, hidden: 4096, heads: 32, vocab: 32000, seq: 1024}}
cluster: {{topology: {}, gpus: 8}}
batch: {{micro: 4}}
training: {{{}}}
{})",
                              topology, training, rest));
}

double seconds_of(const Job& job) { return predict_step(job, Cluster(job.cluster)).seconds; }

TEST_CASE("fp32 leaves the tensor cores idle unless TF32 is on") {
  const double plain = seconds_of(gpt("dgx-a100", "precision: fp32, software: pytorch"));
  const double tf32 = seconds_of(gpt("dgx-a100", "precision: fp32, software: pytorch, tf32: true"));
  const double gemm_flops = 6.0 * 4096 * (4 * 12 * 4096.0 * 4096 + 32000 * 4096.0);
  CHECK(plain > gemm_flops / 19.5e12);
  CHECK(plain < 1.3 * gemm_flops / 19.5e12);
  CHECK(plain > 4 * tf32);
  CHECK(plain < 8 * tf32);
  CHECK(seconds_of(gpt("dgx-1", "precision: fp32, tf32: true")) ==
        Approx(seconds_of(gpt("dgx-1", "precision: fp32"))).epsilon(0.1));
}

TEST_CASE("TF32 is the default only under a stated Transformer Engine") {
  CHECK_FALSE(gpt("dgx-h100", "precision: fp32").training.tf32);
  CHECK_FALSE(gpt("dgx-h100", "precision: fp32, software: megatron-2022").training.tf32);
  CHECK(gpt("dgx-h100", "precision: fp32, software: te-2025").training.tf32);
}

TEST_CASE("a calibration's fp32 GEMMs were TF32 unless it says otherwise") {
  const auto price = [](std::string_view last_size, bool tf32) {
    const std::string file = fmt::format(R"({{"extends": "dgx-h100", "measured": {{"device": "H100 80GB", "kernels": [
      {{"kernel": "gemm", "type": "fp32", "shape": [4096, 4096, 4096, 1, 4, 0{}], "time_ms": 1}}]}}}})",
                                         last_size);
    const Gpu gpu = read_cluster_spec(parse_json(file, "mine.json"), "mine.json").gpu;
    const Gemm gemm{4096, 4096, 4096, 1, DType::fp32, DType::fp32, false, tf32};
    return KernelCost(gpu, {.software = Software::native}, fitted_constants()).price(gemm).seconds;
  };
  CHECK(price("", true) == Approx(1e-3).scale(0));
  CHECK(price("", false) > 4e-3);
  CHECK(price(", 1", false) == Approx(1e-3).scale(0));
}

TEST_CASE("a V100 has neither FlashAttention nor bf16") {
  const Job usual = gpt("dgx-1", "");
  CHECK_FALSE(usual.training.flash_attention);
  CHECK_FALSE(can_fuse_attention(usual));
  CHECK(usual.training.precision == Precision::fp16);
  CHECK(seconds_of(gpt("dgx-1", "precision: bf16")) > 3 * seconds_of(usual));
  CHECK(gpt("dgx-a100", "").training.flash_attention);
  // PyTorch's memory-efficient kernel runs there, and Transformer Engine falls back to the unfused one.
  CHECK(gpt("dgx-1", "software: pytorch, flash_attention: true").training.flash_attention);
  CHECK_FALSE(gpt("dgx-1", "software: te-2024, flash_attention: true").training.flash_attention);
  CHECK_FALSE(gpt("dgx-h100", "software: te-2024, precision: fp32").training.flash_attention);
}

Job experts(int gpus, int ep, std::string_view cluster = "topology: gb200-nvl72") {
  return job_from(fmt::format(R"(
model: {{layers: 2, hidden: 4096, heads: 64, ffn: 1536, vocab: 32000, seq: 4096, experts: 128, topk: 8}}
cluster: {{gpus: {}, {}}}
parallel: {{ep: {}}}
optimizer: {{kind: none}})",
                              gpus, cluster, ep));
}

TEST_CASE("expert groups stay inside a rack") {
  const double in_one_rack = seconds_of(experts(64, 32));
  for (const int gpus : {96, 256, 288}) {
    CAPTURE(gpus);
    CHECK(experts(gpus, 32).cluster.segment_nodes == 16);
    CHECK(seconds_of(experts(gpus, 32)) == Approx(in_one_rack).scale(0).epsilon(0.05));
  }
  CHECK(seconds_of(experts(256, 32, "topology: gb200-nvl72, segment_nodes: 18")) > 1.3 * in_one_rack);
  CHECK(experts(256, 128).cluster.segment_nodes == 16);
  CHECK(experts(288, 8).cluster.segment_nodes == 18);
  CHECK(experts(76, 1).cluster.segment_nodes == 18);
  CHECK(experts(64, 32).cluster.segment_nodes == 0);
  CHECK(experts(256, 32, "topology: dgx-h100").cluster.segment_nodes == 0);
  CHECK(seconds_of(experts(16, 8, "topology: dgx-h100, segment_nodes: 16")) ==
        seconds_of(experts(16, 8, "topology: dgx-h100")));
  check_mentions(input_error_of([] { seconds_of(experts(256, 32, "topology: gb200-nvl72, segment_nodes: 19")); }),
                 {"cluster.segment_nodes", "18"});
}

TEST_CASE("a cluster with no rack to spare is filled") {
  CHECK(experts(288, 32, R"(topology: '{"extends": "gb200-nvl72", "network": {"nodes": 72}}')").cluster.segment_nodes ==
        18);
}

TEST_CASE("a job is refused where NCCL has no algorithm left") {
  const auto error_with = [](std::string_view env, std::string_view kind, std::string_view training = "") {
    return input_error_of(
        [&] { seconds_of(gpt("dgx-a100", training, fmt::format("env: {{{}}}\noptimizer: {{kind: {}}}", env, kind))); });
  };
  check_mentions(error_with("NCCL_ALGO: Tree", "ddp"), {"NCCL_ALGO=Tree", "broadcast", "2.24", "allreduce:Tree"});
  check_mentions(error_with("NCCL_ALGO: Tree", "adam", "software: native"), {"NCCL_ALGO=Tree", "on 8 ranks"});
  check_mentions(error_with("NCCL_ALGO: 'allreduce:NVLS'", "ddp"), {"all_reduce"});
  check_mentions(error_with("NCCL_PROTO: '^LL,LL128,Simple'", "ddp"), {"NCCL_PROTO"});
  CHECK(error_with("NCCL_ALGO: 'allreduce:Tree'", "adam") == "no error");
  CHECK(error_with("NCCL_ALGO: Tree", "ddp", "software: native") == "no error");
  CHECK(error_with("NCCL_ALGO: 'Tree,Ring'", "adam") == "no error");
}

TEST_CASE("a sparse job is set against an all-reduce in the model's type") {
  const auto sparse = [](std::string_view precision, std::string_view scheme) {
    return job_from(fmt::format(R"(
model: {{tensors: [{{name: w, elements: 100000000}}]}}
cluster: {{topology: dgx-a100, gpus: 8, gpus_per_node: 1, nics_per_node: 1, nic_gbps: 10}}
training: {{software: native, precision: {}}}
optimizer: {{kind: sparse, scheme: {}, density: 0.001}})",
                                precision, scheme));
  };
  const Cluster cluster(sparse("bf16", "dense").cluster);
  const double in_fp32 = seconds_of(sparse("bf16", "dense"));
  CHECK(dense_step_seconds(sparse("bf16", "topkA"), cluster) == Approx(in_fp32 / 2).scale(0).epsilon(0.03));
  CHECK(dense_step_seconds(sparse("fp32", "topkA"), cluster) == Approx(in_fp32).scale(0).epsilon(0.03));
}

}  // namespace
}  // namespace stepcast::testing
