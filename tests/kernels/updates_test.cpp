#include <doctest/doctest.h>

#include <array>
#include <limits>
#include <vector>

#include "kernels/cpu/run.hpp"

namespace stepcast::kernels {
namespace {

/// One fp32 tensor, with everything that its update needs.
struct Bench {
  Bench(std::vector<float> start, float lr, float eps, float weight_decay)
      : weight(std::move(start)), gradient(weight.size()), exp_avg(weight.size()), exp_avg_sq(weight.size()) {
    group = {.lr = lr,
             .beta1 = 0.9F,
             .beta2 = 0.999F,
             .gradient_share = 0.1F,
             .square_share = 0.001F,
             .eps = eps,
             .exact_beta1 = 0.9,
             .exact_beta2 = 0.999};
    segment = {gradient.data(), weight.data(), weight.data(), exp_avg.data(), exp_avg_sq.data(), std::ssize(weight), 0,
               &group,          nullptr,       weight_decay};
  }

  void begin(const std::vector<float>& values, float max_norm = 0, int window = 0) {
    std::copy(values.begin(), values.end(), gradient.begin());
    cpu::run(Squares{table(false)});
    cpu::run(BeginUpdate{.squares = totals.data(),
                         .square_count = 1,
                         .max_norm = max_norm,
                         .norm_epsilon = 1e-6F,
                         .loss_scale_window = window,
                         .counters = &counters,
                         .groups = &group,
                         .group_count = 1,
                         .control = &control});
  }
  Table table(bool gated = true) {
    return {&segment, &only_segment, 1, 2048, mixed_formats, totals.data(), gated ? &control : nullptr};
  }

  std::vector<float> weight;
  std::vector<float> gradient;
  std::vector<float> exp_avg;
  std::vector<float> exp_avg_sq;
  Group group;
  Segment segment;
  int only_segment = 0;
  std::array<float, 2> totals{};
  Counters counters;
  Control control;
};

doctest::Approx near(double value) { return doctest::Approx(value).epsilon(1e-6).scale(0); }

TEST_CASE("two steps of Adam, worked by hand") {
  Bench bench({1}, 1e-3F, 1e-8F, 0.01F);
  bench.begin({0.5F});
  cpu::run(Adam{bench.table()});
  CHECK(bench.weight[0] == near(0.99899000));
  bench.begin({-0.25F});
  cpu::run(Adam{bench.table()});
  CHECK(bench.weight[0] == near(0.99871367));
  CHECK(bench.exp_avg[0] == near(0.02));
  CHECK(bench.exp_avg_sq[0] == near(0.00031225));
}

TEST_CASE("a clipped step of LAMB under a loss scale, worked by hand") {
  Bench bench({1, -2, 3, -4}, 0.01F, 1e-6F, 0.01F);
  bench.counters.loss_scale = 128;
  bench.begin({384, 512, 0, -1536}, 1);
  CHECK(bench.counters.gradient_norm == 13);
  cpu::run(LambMoments{bench.table()});
  const std::array squares = bench.totals;
  CHECK(std::sqrt(squares[1] / squares[0]) == near(3.129597));
  cpu::run(LambApply{bench.table(), squares.data()});
  const std::array expected{0.968391, -2.030670, 2.999061, -3.967452};
  for (std::size_t at = 0; at < expected.size(); ++at) CHECK(bench.weight[at] == near(expected[at]));
}

TEST_CASE("a norm that is not finite skips the step, and a large finite one does not") {
  Bench bench({1}, 0.1F, 1e-8F, 0);
  for (const float bad : {std::numeric_limits<float>::infinity(), std::numeric_limits<float>::quiet_NaN()}) {
    bench.begin({bad});
    cpu::run(Adam{bench.table()});
    CHECK(bench.weight[0] == 1);
    CHECK(bench.exp_avg_sq[0] == 0);
  }
  bench.begin({0x1p40F});
  CHECK(bench.counters.steps == 3);
  CHECK(bench.counters.updates == 1);
}

TEST_CASE("a dynamic loss scale halves on overflow, never below 1, and doubles after its window") {
  Bench bench({1}, 0.1F, 1e-8F, 0);
  bench.counters.loss_scale = 2;
  const float overflow = std::numeric_limits<float>::infinity();
  std::vector<float> scales;
  for (const float gradient : {1.0F, overflow, overflow, 1.0F, 1.0F, 1.0F, 1.0F}) {
    bench.begin({gradient}, 0, 2);
    scales.push_back(bench.counters.loss_scale);
  }
  CHECK(scales == std::vector<float>{2, 1, 1, 1, 2, 2, 4});
  CHECK(bench.control.gradient_multiplier == 0.5F);  // That step's gradient still carried the old scale.
}

TEST_CASE("the factor that clips before the reduction is rounded, then divided") {
  const Counters counters{.loss_scale = 8};
  std::uint16_t multiplier = 0;
  std::array<float, 2> verdict{};
  const auto factor = [&](float squares, float max_norm) {
    cpu::run(ClipFactor{&squares, 1, &counters, max_norm, 3, {&multiplier, Type::fp16}, verdict.data()});
    return from_fp16(multiplier);
  };
  CHECK(factor(400, 1) == rounded(rounded(0.4F, Type::fp16) / 3, Type::fp16));
  CHECK(factor(400, 0) == rounded(1.0F / 3, Type::fp16));
  CHECK(verdict == std::array<float, 2>{1, 0});
  CHECK(factor(std::numeric_limits<float>::quiet_NaN(), 1) == rounded(1.0F / 3, Type::fp16));
  CHECK(verdict == std::array<float, 2>{0, 1});
}

}  // namespace
}  // namespace stepcast::kernels
