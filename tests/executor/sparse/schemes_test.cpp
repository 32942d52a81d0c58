#include <doctest/doctest.h>
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <random>

#include "tests/executor/sparse/trial.hpp"

namespace stepcast::testing {
namespace {

GradientOf normal(std::int64_t elements) {
  return [elements](int step, int rank) { return normal_gradient(step, rank, elements); };
}

GradientOf fixed(std::vector<Vector> of_ranks) {
  return [of_ranks = std::move(of_ranks)](int /*step*/, int rank) { return of_ranks[rank]; };
}

/// Noise, a few whole numbers with many ties, zeros, or noise that all ranks share in one corner of the vector.
GradientOf awkward(std::int64_t elements, int seed) {
  return [elements, seed](int step, int rank) {
    const unsigned kind = std::mt19937(seed * 100 + step / 3)() % 5;
    Vector values = normal_gradient(step, kind == 3 ? 0 : rank, elements);
    for (std::int64_t index = 0; index < elements; ++index) {
      if (kind == 1) values[index] = std::round(values[index]);
      if (kind == 2 || (kind == 3 && index > elements / 8)) values[index] = 0;
    }
    return values;
  };
}

Vector times(Vector values, float factor) {
  for (float& value : values) value *= factor;
  return values;
}

const std::vector<Vector> four_ranks{
    {9, 0, 1, 0, -5, 0, 2, 0}, {0, 8, 0, 1, -6, 0, 0, 2}, {4, 0, 1, 0, 0, 7, 2, 0}, {1, 0, 0, 3, 0, 6, 0, -10}};

StepResult first_step(const std::vector<Vector>& gradients, std::string_view optimizer) {
  const auto local = sparse_job({std::ssize(gradients.front())}, static_cast<int>(gradients.size()), optimizer);
  return run_sparse_steps(local, 1, fixed(gradients)).front();
}

TEST_CASE("worked example: four ranks and k = 2") {
  const auto mean = [](const char* scheme) {
    return times(first_step(four_ranks, fmt::format("scheme: {}, density: 0.25, lr: 1", scheme)).weights[3], -1);
  };
  CHECK(mean("dense") == Vector{3.5, 2, 0.5, 1, -2.75, 3.25, 1, -2});
  CHECK(mean("oktopk, sparse: false") == mean("dense"));
  CHECK(mean("topkA") == Vector{3.25, 2, 0, 0, -2.75, 3.25, 0, -2.5});
  CHECK(mean("topkSA") == mean("topkA"));
  CHECK(mean("topkA2") == Vector{3.25, 0, 0, 0, 0, 3.25, 0, 0});
  CHECK(mean("gtopk") == Vector{0, 0, 0, 0, -2.75, 3.25, 0, 0});
  CHECK(first_step(four_ranks, "scheme: gtopk, density: 0.25").residuals[0] == Vector{9, 0, 1, 0, 0, 0, 2, 0});
}

TEST_CASE("worked example: oktopk's exact step") {
  const std::vector<Vector> gradients{{9, 0, 1, 0, -5, 0, 3, 0, 0, 2, 0, 0}, {1, 0, 8, 0, -6, 0, 0, 2, 0, 0, 0, 4}};
  on_sparse_ranks(sparse_job({12}, 2, "scheme: oktopk, density: 0.25"), [&](SparseRank& own) {
    const bool first = own.rank.number == 0;
    own.step(gradients[own.rank.number]);
    CHECK(times(own.output(), 0.5) == Vector{4.5, 0, 4, 0, -5.5, 0, 0, 0, 0, 0, 0, 0});
    CHECK(own.residual() ==
          (first ? Vector{0, 0, 1, 0, 0, 0, 3, 0, 0, 2, 0, 0} : Vector{1, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0, 4}));
    const executor::GroupOutcome outcome = executor::read_outcomes(own.rank).front();
    CHECK(outcome.threshold == (first ? 3 : 4));
    CHECK(outcome.global_threshold == 8);
    const auto* state = static_cast<const int*>(own.rank.memory.address(own.rank.program.sparse->state));
    CHECK(std::vector(state + 7, state + 10) == std::vector{0, 4, 12});
  });
}

TEST_CASE("every scheme equals the reference and loses nothing, on 1 to 7 ranks over 66 steps") {
  const std::array<std::pair<int, double>, 7> shapes{
      {{300, 0.02}, {1, 0.5}, {97, 0.001}, {7, 0.3}, {500, 0.2}, {4, 1}, {260, 0.05}}};
  for (int seed = 0; const char* scheme : sparse_schemes) {
    for (int ranks = 1; ranks <= 7; ++ranks, ++seed) {
      const auto [elements, density] = shapes[(seed + seed / 7) % shapes.size()];
      const std::string options = fmt::format("scheme: {}, density: {}", scheme, density);
      INFO(options, " on ", ranks, " ranks and ", elements, " elements");
      const auto local = sparse_job({elements}, ranks, options);
      CHECK(difference_from_reference(local, 66, awkward(elements, seed)) == "");
    }
  }
}

TEST_CASE("the comparison with the reference can fail") {
  auto local = sparse_job({300}, 3, "scheme: gtopk, density: 0.05");
  local.job.optimizer.as<SparseOptions>().scheme = SparseScheme::topk_a2;
  CHECK(difference_from_reference(local, 5, normal(300)) != "");
}

TEST_CASE("oktopk's other constants, its balance step, a warm-up off the periods and a rising density") {
  for (const char* options :
       {"oktopk_constants: lstm", "oktopk_constants: bert", "balance: true, threshold_period: 6, region_period: 4",
        "warmup_steps: 5", "warmup_steps: 2, density_schedule: [0.3, 0.01, 0.01, 0.2], steps_per_epoch: 3",
        "scheme: topkA, density_schedule: [0.01, 0.3], steps_per_epoch: 2"}) {
    INFO(std::string(options));
    CHECK(difference_from_reference(sparse_job({400}, 5, fmt::format("density: 0.05, {}", options)), 70,
                                    awkward(400, 1)) == "");
  }
}

TEST_CASE("several groups in bf16 lose nothing, and a gradient that is not finite leaves no trace") {
  const std::vector<std::int64_t> sizes{300, 64, 1500, 37, 3};
  const std::int64_t elements = std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0});
  const GradientOf clean = [&](int step, int rank) {
    Vector values = normal_gradient(step, rank, elements);
    for (float& value : values) value = std::round(value * 16) / 16;
    return values;
  };
  // Steps 0 and 5 overflow, the first of them where thresholds and regions are made.
  const GradientOf spoiled = [&](int step, int rank) {
    Vector values = clean(step - (step > 0 ? 1 : 0) - (step > 5 ? 1 : 0), rank);
    if (step == 0 && rank == 1) values.back() = std::numeric_limits<float>::quiet_NaN();
    if (step == 5 && rank != 1) values[7] = (rank == 0 ? 1.0F : -1.0F) * std::numeric_limits<float>::infinity();
    return values;
  };
  for (const char* scheme : sparse_schemes) {
    INFO(std::string(scheme));
    const auto local =
        sparse_job(sizes, 3, fmt::format("scheme: {}, density: 0.02, merge_elements: 350, threshold_period: 4", scheme),
                   "precision: bf16, loss_scale: 256");
    REQUIRE(local.plan.programs.front().sparse->groups.size() == 3);
    const std::vector<StepResult> results = run_sparse_steps(local, 12, spoiled);
    CHECK(std::ranges::count_if(results, &StepResult::skipped) == 2);
    CHECK(results[5].residuals == results[4].residuals);
    CHECK(lost_gradient(results, spoiled) == 0);
    CHECK(results.back().weights[0] == results.back().weights[2]);
    const StepResult unspoiled = run_sparse_steps(local, 10, clean).back();
    CHECK(results.back().weights == unspoiled.weights);
    CHECK(results.back().residuals == unspoiled.residuals);
  }
}

TEST_CASE("gtopk keeps what the tree dropped, though its index survives elsewhere") {
  const StepResult result = first_step({{1, 0}, {0, 2}, {5, 0}, {4, 0}}, "scheme: gtopk, density: 0.5");
  CHECK(result.outputs[0] == Vector{9, 0});
  CHECK(result.residuals == std::vector<Vector>{{1, 0}, {0, 2}, {0, 0}, {0, 0}});
}

TEST_CASE("ties go to the lower index, and a threshold keeps them all") {
  const std::vector<Vector> gradient{{1, 2, -2, 3, 2, 0}};
  CHECK(first_step(gradient, "scheme: topkSA, density: 0.5").outputs[0] == Vector{0, 2, -2, 3, 0, 0});
  CHECK(first_step(gradient, "scheme: gaussiankSA, density: 0.5").outputs[0] == Vector{0, 2, -2, 3, 2, 0});
}

TEST_CASE("indices above 2^24 arrive exactly") {
  constexpr std::int64_t odd = (1 << 24) + 1;
  for (const char* scheme : {"gaussiankconcat", "gtopk", "oktopk"}) {
    on_sparse_ranks(sparse_job({odd + 4}, 2, fmt::format("scheme: {}, density: 1.3e-7", scheme)), [](SparseRank& own) {
      Vector gradient(odd + 4);
      gradient[odd] = gradient[odd + 2] = 1 + static_cast<float>(own.rank.number);
      own.step(gradient);
      gradient[odd] = gradient[odd + 2] = 3;
      const bool arrived = std::memcmp(own.output().data(), gradient.data(), 4 * gradient.size()) == 0;
      CHECK(arrived);
    });
  }
}

TEST_CASE("what a threshold selects beyond the capacities stays in the residual") {
  // Equal values all reach any exact threshold.
  constexpr int elements = 1'500'000;
  for (const char* scheme : {"topkAopt", "oktopk"}) {
    const auto local = sparse_job({elements}, 3, fmt::format("scheme: {}, density: 0.001", scheme));
    const GradientOf ones = [](int, int) { return Vector(elements, 1); };
    const std::vector<StepResult> results = run_sparse_steps(local, 2, ones);
    CHECK(results[0].outcomes[0].selected == local.plan.programs.front().sparse->capacities.selected);
    CHECK(results[0].outcomes[0].selected < elements);
    CHECK(lost_gradient(results, ones) == 0);
    const GradientOf spoiled = [&](int step, int rank) {
      Vector values = ones(step, rank);
      if (rank == 2) values.back() = std::numeric_limits<float>::quiet_NaN();
      return values;
    };
    CHECK(run_sparse_steps(local, 1, spoiled).front().skipped);
  }
}

TEST_CASE("norm_clip scales each rank's gradient to its share of the limit") {
  const std::vector<Vector> gradients{{30, 40, 0}, {0.3, 0.4, 0}, {0, 0, 0}, {0, 0, 0}};
  const StepResult result = first_step(gradients, "scheme: topkA, density: 0.34, norm_clip: 10");
  CHECK(result.outputs[0][1] == doctest::Approx(4.4));
  CHECK(result.residuals[0][0] == doctest::Approx(3));
  CHECK(first_step(gradients, "scheme: topkSA, density: 0.34, norm_clip: 10").outputs[0][1] == doctest::Approx(40.4));
}

TEST_CASE("SGD's momentum and decay, clipping and Adam follow the reduction, after a warm-up too") {
  const GradientOf gradient = fixed({{8, 0}, {0, 0}});
  for (const char* warmup : {"warmup_steps: 0", "warmup_steps: 1"}) {
    const auto weight = [&](const char* options) {
      const auto local = sparse_job({2}, 2, fmt::format("scheme: topkA, lr: 0.5, {}, {}", warmup, options),
                                    "precision: fp16, loss_scale: 64");
      return run_sparse_steps(local, 2, gradient).back().weights[1][0];
    };
    // The velocity is 4, and then 0.5 · 4 + 4 - 0.25 · 2.
    CHECK(weight("momentum: 0.5, weight_decay: 0.25") == -4.75);
    CHECK(weight("max_grad_norm: 1") == doctest::Approx(-1));
    CHECK(weight("update: adam") == doctest::Approx(-1));
  }
}

TEST_CASE("the diagnostics measure the distance from the dense top k") {
  // The dense sum's two largest are 14 and 13, and gtopk delivers -11 and 13.
  const StepResult result = first_step(four_ranks, "scheme: gtopk, density: 0.25, diagnostics: true");
  CHECK(result.outcomes[0].distance.value() == doctest::Approx(std::sqrt((196.0 + 121) / 650)));
  CHECK(result.outcomes[0].kept == 2);
  CHECK(difference_from_reference(sparse_job({200}, 3, "density: 0.1, diagnostics: true"), 5, normal(200)) == "");
}

}  // namespace
}  // namespace stepcast::testing
