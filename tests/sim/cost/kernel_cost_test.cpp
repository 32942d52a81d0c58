#include "sim/cost/kernel_cost.hpp"

#include <doctest/doctest.h>

#include <cmath>
#include <random>

#include "sim/cost/host_cost.hpp"

namespace stepcast {
namespace {

const Gpu v100{"V100", GpuGeneration::volta, 80, 16'000'000'000, 0.9e12, 125e12, 0, 15.7e12};
const Gpu a100{"A100", GpuGeneration::ampere, 108, 80'000'000'000, 2.039e12, 312e12, 0, 156e12};
const Gpu h100{"H100", GpuGeneration::hopper, 132, 80'000'000'000, 3.352e12, 989.4e12, 1978.9e12, 494.7e12};
const Gpu b200{"B200", GpuGeneration::blackwell, 148, 180'000'000'000, 8e12, 2250e12, 4500e12, 1125e12};

KernelCost cost_on(const Gpu& gpu, Software software = Software::native) {
  return {gpu, {.software = software}, fitted_constants()};
}

double seconds_on(const Gpu& gpu, const Work& work) { return cost_on(gpu).price(work).seconds; }

bool within(double value, double expected, double share) { return std::abs(value / expected - 1) <= share; }

/// Sizes spread evenly over their orders of magnitude.
class Shapes {
 public:
  int size(int most_bits) {
    return static_cast<int>(std::exp2(std::uniform_real_distribution<>(0, most_bits)(random_)));
  }
  Gemm gemm() { return {.m = size(16), .n = size(16), .k = size(16), .batch = size(6)}; }
  Attention attention() {
    const int heads = size(6);
    const int tokens = size(15);
    return {size(4), heads, heads, tokens, tokens, 32 * size(3), DType::bf16, size(2) > 1, size(2) > 1};
  }
  MemoryPass pass() { return {size(30), size(5), static_cast<AccessPattern>(size(2) - 1)}; }

 private:
  std::mt19937 random_{7};
};

constexpr Attention long_attention{2, 32, 32, 4096, 4096, 128, DType::bf16, true};

TEST_CASE("a job can name its attention kernel, which the executor ignores") {
  const auto seconds = [](const Gpu& gpu, AttentionKernel kernel, Software software = Software::pytorch) {
    const Training training{.software = software, .attention_kernel = kernel};
    return KernelCost(gpu, training, fitted_constants()).price(long_attention).seconds;
  };
  using enum AttentionKernel;
  CHECK(seconds(h100, usual) == seconds(h100, cudnn));
  CHECK(seconds(a100, usual) == seconds(a100, flash2));
  CHECK(within(seconds(h100, flash2) / seconds(h100, cudnn), 1.85, 0.05));
  CHECK(within(seconds(a100, triton) / seconds(a100, flash2), 1.4, 0.01));
  CHECK(seconds(h100, triton, Software::native) == seconds(h100, usual, Software::native));
}

TEST_CASE("adding to a gradient slows a throttled GEMM, and more so in fp32") {
  Gemm gemm{.m = 16384, .n = 16384, .k = 4096};
  const double plain = seconds_on(b200, gemm);
  gemm.accumulates = true;
  const double narrow = seconds_on(b200, gemm);
  gemm.output = DType::fp32;
  CHECK(narrow > plain);
  CHECK(seconds_on(b200, gemm) > narrow);
  // SimuMax's benchmark has this shape at 0.452 of a B200's peak, and its forward pass at 0.510.
  CHECK(within(seconds_on(b200, gemm) / plain, 0.510 / 0.452, 0.05));
}

TEST_CASE("a loop that replays graphs costs the same under every framework") {
  const CostConstants constants = fitted_constants();
  const Operation step{.body = HostWork{HostTask::step}};
  for (const Software software : {Software::pytorch, Software::te_2025}) {
    CHECK(HostCost({.cuda_graphs = true, .software = software}, constants).seconds(step) ==
          constants.graph_step_seconds);
  }
  CHECK(HostCost({.cuda_graphs = true, .software = Software::native}, constants).seconds(step) == 0);
}

TEST_CASE("an H100's kernels take what was measured") {
  CHECK(within(seconds_on(h100, Gemm{8192, 8192, 8192}), 2 * std::pow(8192, 3) / 692e12, 0.05));
  CHECK(within(seconds_on(h100, Gemm{2048, 2048, 2048}), 25e-6, 0.1));
  CHECK(within(seconds_on(h100, Gemm{.m = 8192, .n = 12288, .k = 12288, .input = DType::fp8}), 1900e-6, 0.05));
  CHECK(within(seconds_on(h100, long_attention), 490e-6, 0.05));
  CHECK(within(cost_on(h100, Software::megatron_2022).price(long_attention).seconds *
                   fitted_constants().of(Software::megatron_2022).efficiency.attention,
               900e-6, 0.05));
  CHECK(within(seconds_on(h100, MemoryPass{28 << 20}), (28 << 20) / 2203e9, 0.05));
}

TEST_CASE("no kernel beats the data sheet") {
  Shapes shapes;
  for (const Gpu& gpu : {v100, a100, h100, b200}) {
    for (int i = 0; i < 300; ++i) {
      const Gemm gemm = shapes.gemm();
      CHECK(seconds_on(gpu, gemm) > 2.0 * gemm.m * gemm.n * gemm.k * gemm.batch / gpu.fp16_flops);
      const Attention attention = shapes.attention();
      const double pairs = 1.0 * attention.batch * attention.heads * attention.queries * attention.keys;
      CHECK(seconds_on(gpu, attention) > 2 * pairs * attention.head_dim / gpu.fp16_flops);
      const MemoryPass pass = shapes.pass();
      CHECK(seconds_on(gpu, pass) > pass.bytes / gpu.memory_bytes_per_second);
    }
  }
}

TEST_CASE("more memory bandwidth never slows a kernel") {
  Gpu h200 = h100;
  h200.memory_bytes_per_second = 4.8e12;
  Shapes shapes;
  for (int i = 0; i < 300; ++i) {
    for (const Work& work : {Work{shapes.gemm()}, Work{shapes.attention()}, Work{shapes.pass()}}) {
      CHECK(seconds_on(h200, work) <= seconds_on(h100, work));
    }
  }
}

TEST_CASE("one tile more than a wave costs far more than its share") {
  const double full_wave = seconds_on(a100, Gemm{256 * 9, 128 * 12, 1024});
  CHECK(seconds_on(a100, Gemm{256 * 9 + 8, 128 * 12, 1024}) > 1.15 * full_wave);
}

TEST_CASE("types run at their own rates, and FP8 falls back where there is none") {
  const auto square = [](DType input) { return Gemm{.m = 8192, .n = 8192, .k = 8192, .input = input}; };
  CHECK(seconds_on(h100, square(DType::fp16)) == seconds_on(h100, square(DType::bf16)));
  Gemm tf32 = square(DType::fp32);
  tf32.tf32 = true;
  CHECK(within(seconds_on(h100, tf32), 2 * seconds_on(h100, square(DType::bf16)), 0.1));
  CHECK(within(seconds_on(a100, square(DType::fp8)), seconds_on(a100, square(DType::bf16)), 0.1));
}

TEST_CASE("empty work has a finite price") {
  for (const Work& work : {Work{Gemm{}}, Work{Attention{}}, Work{MemoryPass{0, 0}}, Work{TimedWork{}}}) {
    const KernelPrice price = cost_on(h100).price(work);
    CHECK(price.seconds < 1e-5);
    CHECK(cost_on(h100).slowdown(price, {16, 1e11}) < 2);
  }
}

TEST_CASE("slowdown is 1 alone and grows with the load") {
  Shapes shapes;
  const KernelCost cost = cost_on(h100);
  for (int i = 0; i < 100; ++i) {
    for (const Work& work : {Work{shapes.gemm()}, Work{shapes.attention()}, Work{shapes.pass()}, Work{TimedWork{1}}}) {
      const KernelPrice price = cost.price(work);
      CHECK(price.memory_share <= 1);
      CHECK(cost.slowdown(price, {}) == 1);
      const int sms = shapes.size(8);
      CHECK(cost.slowdown(price, {sms, 0}) >= 1);
      CHECK(cost.slowdown(price, {sms + 1, 0}) >= cost.slowdown(price, {sms, 0}));
      CHECK(cost.slowdown(price, {sms, 1e11}) >= cost.slowdown(price, {sms, 0}));
    }
  }
}

TEST_CASE("a GEMM of one wave takes two once it no longer fits") {
  const KernelCost cost = cost_on(h100);
  const KernelPrice price = cost.price(Gemm{2048, 2048, 8192});
  CHECK(cost.slowdown(price, {2, 0}) == 1);
  CHECK(within(cost.slowdown(price, {4, 100e9}), 1.884, 0.05));
}

TEST_CASE("sixteen channels leave an A100 92 of its 108 SMs") {
  const KernelCost cost = cost_on(a100);
  CHECK(cost.slowdown(cost.price(Gemm{4096, 4096, 4096}), {16, 0}) >= 1.17);
  CHECK(cost.slowdown(cost.price(TimedWork{1e-3}), {16, 0}) >= 1.17);
}

TEST_CASE("a stated slowdown replaces the model") {
  const KernelCost cost(a100, {.overlap_slowdown = 1.76}, fitted_constants());
  const KernelPrice price = cost.price(TimedWork{1.18e-3});
  CHECK(within(price.seconds * cost.slowdown(price, {2, 1e9}), 2.08e-3, 0.002));
  CHECK(cost.slowdown(price, {}) == 1);
}

TEST_CASE("a collective slows only where its SMs cannot keep up with a busy memory") {
  const KernelCost cost = cost_on(h100);
  CHECK(within(cost.collective_slowdown(1, {16, 700e9}), 350.0 / 217, 0.05));
  CHECK(cost.collective_slowdown(1, {32, 700e9}) == 1);
  CHECK(cost.collective_slowdown(0.2, {16, 700e9}) == 1);
  CHECK(cost.collective_slowdown(1, {}) == 1);
}

TEST_CASE("the host pays for each launch and task, and graphs remove most of it") {
  CostConstants constants = fitted_constants();
  constants.of(Software::pytorch).host = {
      .launch = 10e-6, .batch_launch = 4e-6, .collective = 30e-6, .visit_bucket = 7e-6};
  const HostCost eager({.software = Software::pytorch}, constants);
  const Operation separate{Kernel{MemoryPass{1, 3}}};
  CHECK(within(eager.seconds(separate), 30e-6, 1e-9));
  CHECK(within(eager.seconds({Kernel{MemoryPass{1, 3, AccessPattern::multi_tensor}}}), 18e-6, 1e-9));
  CHECK(within(eager.seconds({HostWork{HostTask::visit_bucket, 2}}), 14e-6, 1e-9));
  CHECK(within(eager.seconds({Transfer{}}), 30e-6, 1e-9));
  CHECK(eager.seconds({GradientReady{}}) == 0);
  CHECK(HostCost({.cuda_graphs = true, .software = Software::pytorch}, constants).seconds(separate) < 1e-6);
}

}  // namespace
}  // namespace stepcast
