#include <doctest/doctest.h>
#include <fmt/core.h>

#include "sim/base/document.hpp"
#include "sim/cost/kernel_cost.hpp"
#include "sim/engine/simulator.hpp"
#include "sim/job/options.hpp"
#include "sim/model/listed_work.hpp"
#include "sim/model/tensors.hpp"
#include "sim/plan/memory.hpp"
#include "sim/plan/planner.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/jobs.hpp"

namespace stepcast::testing {
namespace {

using doctest::Approx;

constexpr std::string_view every_kernel = R"(
    shape: [64, 3, 7, 7],
    forward: [{convolution: [802816, 64, 147, 1], bytes: 122000000}, {gemm: [8192, 4096, 4096, 2], type: fp32},
              {attention: [8, 16, 4, 1024, 1024, 64], causal: true}, {elementwise: 1000000}],
    backward: [{reduction: 2000000}, {attention_gradient: [8, 16, 4, 1024, 1024, 64], causal: true}])";

Job listed(std::string_view tensor, std::string_view model = "", std::string_view rest = "") {
  return job_from(fmt::format("model: {{tensors: [{{name: w, {}}}], {}}}\ncluster: {{topology: dgx-a100, gpus: 1}}\n{}",
                              tensor, model, rest));
}

MemoryReport memory_of(const Job& job) { return peak_memory(make_plan(job, 8), Cluster(job.cluster)); }

TEST_CASE("a list's activations count, and without them the fit is unknown") {
  CHECK_FALSE(memory_of(listed("elements: 1000")).counts_activations);
  CHECK(memory_of(listed("elements: 1000", "activation_bytes: 0")).counts_activations);
  const MemoryReport stated = memory_of(listed("elements: 1000", "activation_bytes: 8e10, workspace_bytes: 1e10"));
  CHECK(static_cast<double>(stated.peak_bytes) == Approx(9e10).epsilon(0.01));
  CHECK_FALSE(stated.fits());
}

TEST_CASE("a list's workspace is held beside its gradients too") {
  const auto peak = [](std::string_view model) {
    return memory_of(listed("elements: 1e9", model, "optimizer: {kind: none}")).peak_bytes;
  };
  CHECK(peak("activation_bytes: 1000, workspace_bytes: 1e8") - peak("activation_bytes: 1000") == 100'000'000);
}

TEST_CASE("shapes and kernels are written as they were read") {
  const Job job = listed(every_kernel, "recorded_micro: 8, recorded_precision: fp16");
  CHECK(job.model.tensors[0].elements == 64 * 3 * 7 * 7);
  CHECK(job.batch.micro == 8);
  CHECK(job.training.precision == Precision::fp16);
  CHECK(get_option(job, "model.tensors") == parse_yaml(fmt::format("[{{name: w, {}}}]", every_kernel), "expected"));
}

TEST_CASE("listed kernels take what the GPU's own costs give") {
  const Job job = listed(every_kernel, "", "optimizer: {kind: none}\ntraining: {software: native}");
  const Cluster cluster(job.cluster);
  const KernelCost cost(cluster.gpu(), job.training, fitted_constants());
  const Attention forward{8, 16, 4, 1024, 1024, 64, DType::bf16, true};
  Attention backward = forward;
  backward.backward = true;
  double seconds = 0;
  for (const Work& work :
       std::initializer_list<Work>{Gemm{802816, 64, 147}, Gemm{8192, 4096, 4096, 2, DType::fp32, DType::fp32}, forward,
                                   backward, MemoryPass{1000000}, MemoryPass{2000000, 1, AccessPattern::row_wise}}) {
    seconds += cost.price(work).seconds;
  }
  CHECK(predict_step(job, cluster).breakdown[Activity::compute] == Approx(seconds).scale(0));
  CHECK(model_flops_per_step(job) ==
        Approx(2.0 * 802816 * 64 * 147 + 4.0 * 8192 * 4096 * 4096 + 12.0 * 8 * 16 * 1024 * 1024 * 64));
}

TEST_CASE("a convolution uses TF32 and reads its input once, and a depthwise one is bound by memory") {
  const Training fp32{.precision = Precision::fp32, .software = Software::pytorch};
  const auto work = [&](std::int64_t n, std::int64_t k, std::int64_t groups) {
    return work_of({ListedKernel::Kind::convolution, {100000, n, k, groups}, 5000}, fp32);
  };
  CHECK(std::get<Gemm>(work(64, 576, 1)).tf32);
  CHECK(std::get<Gemm>(work(64, 576, 1)).bytes == 5000);
  CHECK(std::get<MemoryPass>(work(1, 9, 64)).bytes == 5000);
}

TEST_CASE("later micro-batches add their gradients to the first one's") {
  const auto compute = [](int global) {
    const Job job = listed("elements: 1e9, forward: [{elementwise: 1e9}]", "",
                           fmt::format("optimizer: {{kind: none}}\nbatch: {{global: {}}}", global));
    return predict_step(job, Cluster(job.cluster)).breakdown[Activity::compute];
  };
  CHECK(compute(2) == Approx(8 * compute(1)).scale(0).epsilon(0.01));
}

TEST_CASE("a recorded list holds for one micro-batch and one width of number") {
  const auto error_with = [](std::string_view rest) {
    return input_error_of([&] { listed(every_kernel, "recorded_micro: 8, recorded_precision: bf16", rest); });
  };
  check_mentions(error_with("batch: {micro: 16}"), {"batch.micro is 16", "recorded for 8"});
  check_mentions(error_with("training: {precision: fp32}"), {"recorded in bf16"});
  check_mentions(error_with("training: {precision: fp8}"), {"recorded in bf16"});
  CHECK(error_with("training: {precision: fp16}") == "no error");
}

TEST_CASE("a wrong shape or kernel is named") {
  const auto error_with = [](std::string_view tensor) { return input_error_of([&] { listed(tensor); }); };
  check_mentions(error_with("shape: [2, 3], elements: 5"), {"model.tensors[0].elements", "6"});
  check_mentions(error_with("shape: [2, 0]"), {"model.tensors[0].shape[1]"});
  check_mentions(error_with("shape: [1e9, 1e9]"), {"model.tensors[0].shape[1]"});
  check_mentions(error_with("shape: [2], forward: [{gemm: [1, 2]}]"), {"forward[0].gemm", "[m, n, k, count]"});
  check_mentions(error_with("shape: [2], forward: [{gemm: [1e9, 1e9, 1e9, 1]}]"), {"product"});
  check_mentions(error_with("shape: [2], forward: [{elementwise: 1, reduction: 1}]"), {"exactly one"});
  check_mentions(error_with("shape: [2], forward: [{convolution: [1, 1, 1, 1]}]"), {"bytes is missing"});
}

}  // namespace
}  // namespace stepcast::testing
