#include <doctest/doctest.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>

#include "sim/cluster/cluster.hpp"
#include "sim/cost/kernel_cost.hpp"
#include "sim/engine/simulator.hpp"
#include "sim/optimizers/sparse/sparse.hpp"
#include "sim/plan/check.hpp"
#include "sim/plan/planner.hpp"
#include "sim/plan/sparse/traffic.hpp"
#include "sim/timeline/phases.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/jobs.hpp"

namespace stepcast::testing {
namespace {

constexpr std::array schemes{"dense",  "topkA",     "topkA2",          "topkAopt",    "gtopk",
                             "topkSA", "gaussiank", "gaussiankconcat", "gaussiankSA", "oktopk"};

/// So many equal tensors, each with 2 ms of the backward pass.
Job sparse_job(int tensors, std::int64_t elements, int gpus, std::string_view optimizer,
               std::string_view software = "native", std::string_view cluster = "") {
  std::string list;
  for (int index = 0; index < tensors; ++index)
    list += fmt::format("{{name: t{}, elements: {}, backward_us: 2000}},", index, elements);
  return job_from(fmt::format(
      "{{model: {{tensors: [{}]}}, cluster: {{topology: dgx-h100, gpus: {}, {}}}, training: {{software: {}, "
      "precision: fp32}}, optimizer: {{kind: sparse, {}}}}}",
      list, gpus, cluster, software, optimizer));
}

SparseTraffic traffic_of(const Job& job) { return sparse_traffic(make_plan(job, 8).programs.front()); }
double seconds_of(const Job& job) { return predict_step(job, Cluster(job.cluster)).seconds; }

bool warns(const Job& job, std::string_view words) {
  return std::ranges::any_of(make_plan(job, 8).notes.warnings,
                             [&](const std::string& warning) { return warning.find(words) != std::string::npos; });
}

TEST_CASE("sparse worked example: the bytes of 26,214,400 elements on 8 ranks") {
  const auto job = [](const char* scheme) { return sparse_job(1, 26'214'400, 8, fmt::format("scheme: {}", scheme)); };
  CHECK(top_count(26'214'400, 0.001) == 26'214);
  CHECK(gaussian_multiplier(0.001) == doctest::Approx(3.290527).epsilon(1e-7));
  CHECK(traffic_of(job("dense")).critical_bytes == 183'500'800);
  CHECK(traffic_of(job("topkA")).critical_bytes == 1'467'984);
  CHECK(traffic_of(job("gtopk")).critical_bytes == 1'258'272);
  CHECK(traffic_of(job("gtopk")).mean_bytes == 2 * 7 * 26'214);
  const Plan plan = make_plan(job("oktopk"), 8);
  const SparseTraffic reuse = sparse_traffic(plan.programs.front(), plan.programs.front().variants.back());
  CHECK(reuse.mean_bytes == doctest::Approx(366'996).epsilon(0.05));
  CHECK(reuse.critical_bytes < 550'494);
  CHECK(traffic_of(job("oktopk")).mean_bytes > 1.05 * reuse.mean_bytes);
}

TEST_CASE("a gather of 1% ties with a dense all-reduce at 100 ranks, and at 50 against 16 bits") {
  const auto job = [](int gpus) { return sparse_job(1, 10'000'000, gpus, "scheme: topkA, density: 0.01"); };
  CHECK(traffic_of(job(64)).mean_bytes == 8.0 * 100'000 * 63);
  CHECK(traffic_of(job(64)).dense_bytes == 8.0 * 10'000'000 * 63 / 64);
  CHECK(traffic_of(job(100)).mean_bytes == doctest::Approx(traffic_of(job(100)).dense_bytes));
  CHECK(!warns(job(48), "dense all-reduce"));
  CHECK(warns(job(56), "dense all-reduce in 16 bits"));
  CHECK(warns(job(104), "dense all-reduce in fp32"));
  CHECK(warns(job(8), "convergence is not predicted"));
  // With one rank nothing travels, so all that it loses is the selection.
  CHECK(seconds_of(job(1)) > seconds_of(sparse_job(1, 10'000'000, 1, "scheme: dense")) + 30e-6);
}

TEST_CASE("every scheme's plan is free of races and deadlocks") {
  for (int turn = 0; const char* scheme : schemes) {
    for (const int gpus : {1, 3, 8, 24}) {
      const char* software = std::array{"native", "te-2024", "ok-topk"}[turn++ % 3];
      INFO(std::string(scheme), " on ", gpus, " under ", std::string(software));
      const std::string options = fmt::format(
          "scheme: {}, merge_elements: 1500, balance: true, diagnostics: {}, density: 0.1", scheme, turn % 5 == 0);
      const Plan plan = make_plan(sparse_job(5, 1000, gpus, options, software), 8);
      CHECK(find_race(plan).value_or("") == "");
      for (const int queues : {1, 8}) CHECK(find_deadlock(plan, queues).value_or("") == "");
    }
  }
}

TEST_CASE("the race check sees a sparse stage that does not wait for its gradients") {
  Plan plan = make_plan(sparse_job(2, 1000, 4, "scheme: topkA, warmup_steps: 0"), 8);
  std::erase_if(plan.programs.front().variants.front().operations, [](const Operation& operation) {
    return operation.stream != main_stream && std::holds_alternative<WaitEvent>(operation.body);
  });
  CHECK(find_race(plan).has_value());
}

TEST_CASE("a group closes with the tensor that fills it, and phases start with an exact step") {
  const Plan plan = make_plan(
      sparse_job(5, 1000, 4, "merge_elements: 1001, warmup_steps: 5, density_schedule: [0.5], steps_per_epoch: 40"), 8);
  const Program& program = plan.programs.front();
  REQUIRE(program.sparse->groups.size() == 3);
  CHECK(program.sparse->groups[1].elements == 2000);
  CHECK(program.sparse->groups[2].elements == 1000);
  const auto at = [&](int updates, bool fresh = false) {
    const StepVariant& variant = program.variant_after(updates, fresh);
    return std::pair<std::int64_t, int>(variant.until == for_ever ? 0 : variant.until, variant.period);
  };
  using Found = std::vector<std::pair<std::int64_t, int>>;
  CHECK((Found{at(0), at(4), at(5), at(6), at(32), at(40), at(41), at(41, true), at(64), at(96)} ==
         Found{{5, 1}, {5, 1}, {40, 64}, {40, 1}, {40, 32}, {0, 64}, {0, 1}, {0, 64}, {0, 64}, {0, 32}}));
}

TEST_CASE("fill-in, overlap, skew and the balance step change the expected traffic") {
  const auto traffic = [](std::string_view options) { return traffic_of(sparse_job(1, 10'000'000, 16, options)); };
  const auto entries = [](double count) { return doctest::Approx(8 * count * 15 / 16).epsilon(0.001); };
  CHECK(traffic("scheme: topkSA, density: 0.01").mean_bytes == entries(1e5 + 1e7 * (1 - std::pow(0.99, 16))));
  CHECK(traffic("scheme: topkSA, density: 0.01, selection_overlap: 1").mean_bytes == entries(2e5));
  CHECK(traffic("scheme: topkSA, density: 0.05").mean_bytes == entries(5e5 + 1e7 / 2));
  const SparseTraffic skewed = traffic("scheme: gaussiankSA, density: 0.01, region_skew: 3");
  CHECK(skewed.critical_bytes == doctest::Approx(3 * skewed.mean_bytes).epsilon(0.001));
  CHECK(traffic("region_skew: 8, balance: true").critical_bytes < 0.7 * traffic("region_skew: 8").critical_bytes);
}

TEST_CASE("sparse wins on a slow network and loses on a fast one, and smaller groups overlap the backward pass") {
  const auto seconds = [](int gpus, std::string_view options, std::string_view software = "native") {
    return seconds_of(sparse_job(16, 20'000'000, gpus, options, software, "nics_per_node: 1, nic_gbps: 10"));
  };
  CHECK(seconds(32, "scheme: oktopk") < seconds(32, "scheme: dense") / 10);
  CHECK(seconds(8, "scheme: oktopk", "pytorch") > seconds(8, "scheme: dense", "pytorch"));
  CHECK(seconds(32, "merge_elements: 40000000") < 0.85 * seconds(32, "scheme: oktopk"));
  // Both copies of 1.28 GB go through host memory.
  CHECK(seconds(8, "scheme: dense", "ok-topk") - seconds(8, "scheme: dense", "pytorch") ==
        doctest::Approx(0.256).epsilon(0.02));
}

TEST_CASE("only the pairs of a round of the tree load the network") {
  // Between two nodes one list goes up and one comes down, at 10 Gb/s.
  const Job job =
      sparse_job(1, 100'000'000, 16, "scheme: gtopk, density: 0.05", "native", "nics_per_node: 1, nic_gbps: 10");
  const double on_the_wire = 2 * 8 * 5e6 / 1.25e9;
  CHECK(seconds_of(job) > on_the_wire);
  CHECK(seconds_of(job) < 1.5 * on_the_wire);
}

TEST_CASE("a group's phases are disjoint") {
  const Job job = sparse_job(4, 1'000'000, 16, "merge_elements: 2000000");
  const Timeline timeline = Simulator(job, Cluster(job.cluster)).trace(make_plan(job, 8));
  const std::vector<Phases> groups = phases_on(timeline, sparse_stream_name);
  REQUIRE(groups.size() == 2);
  std::vector<Span> spans = timeline.spans;
  std::erase_if(spans, [&](const Span& span) {
    return span.index != 1 || timeline.lanes[span.lane].rank_class != 0 ||
           timeline.lanes[span.lane].name != sparse_stream_name;
  });
  double total = 0;
  for (const PhaseTime& phase : groups[1]) total += phase.seconds;
  CHECK(total / to_seconds(spans.back().end - spans.front().start) == doctest::Approx(1));
  for (const char* name : {"select", "counts", "host", "scatter", "sum", "gather", "clear"}) {
    CHECK(std::ranges::count(groups[1], name, &PhaseTime::name) == 1);
  }
}

TEST_CASE("PyTorch's selections cost what they did on an H100") {
  for (const auto& [exponent, scheme, microseconds] : std::vector<std::tuple<int, std::string, double>>{
           {24, "topkA", 436}, {27, "topkA", 3124}, {24, "topkAopt", 190}, {27, "topkAopt", 1011}}) {
    const std::int64_t elements = std::int64_t{1} << exponent;
    const Job job = sparse_job(1, elements, 8, "scheme: " + scheme, "pytorch");
    const Plan plan = make_plan(job, 8);
    const SparseLayout& layout = *plan.programs.front().sparse;
    const SparseAction action{.density = 0.001};
    const KernelCost cost(Cluster(job.cluster).gpu(), job.training, fitted_constants());
    const double adding = cost.price(MemoryPass{12 * elements}).seconds;
    const double selecting =
        cost.price(sparse_work(layout, action, expected_counts(layout, action), job.training)).seconds - adding;
    CHECK(1e6 * selecting == doctest::Approx(microseconds).epsilon(0.1));
  }
}

TEST_CASE("upstream's sparse defects are named under its own profile only") {
  const auto defects = [](std::int64_t elements, int gpus, std::string_view options,
                          std::string_view software = "ok-topk") {
    std::string ids;
    for (const UpstreamDefect& defect : make_plan(sparse_job(1, elements, gpus, options, software), 8).defects)
      ids += fmt::format("{} ", defect.id);
    return ids;
  };
  CHECK(defects(1000, 6, "scheme: gtopk") == "sparse-tree-partner sparse-tree-clearing ");
  CHECK(defects(1000, 6, "scheme: gtopk", "pytorch") == "");
  CHECK(defects(1000, 8, "scheme: oktopk") == "");
  CHECK(defects(400'000'000, 8, "warmup_steps: 10") ==
        "sparse-float-indices sparse-boundary-overflow sparse-first-step ");
}

TEST_CASE("sparse jobs take their defaults from the set of constants, and refuse what cannot work") {
  const SparseOptions bert =
      sparse_job(1, 10, 8, "oktopk_constants: bert, region_period: 16").optimizer.as<SparseOptions>();
  CHECK((bert.warmup_steps == 0 && bert.threshold_period == 128 && bert.region_period == 16 && bert.balance));
  check_mentions(input_error_of([] { sparse_job(1, 10, 8, "density: 0"); }), {"optimizer.density"});
  check_mentions(input_error_of([] { sparse_job(1, 10, 8, "density_schedule: [0.1]"); }), {"steps_per_epoch"});
  check_mentions(input_error_of([] { sparse_job(1, 10, 8, "scheme: oktopk", "native, cuda_graphs: true"); }),
                 {"cuda_graphs"});
  check_mentions(input_error_of([] { make_plan(sparse_job(1, 3'000'000'000, 8, "scheme: topkA"), 8); }),
                 {"merge_elements"});
  check_mentions(input_error_of([] {
                   job_from(
                       "{model: {layers: 2, hidden: 64, heads: 2, vocab: 64}, cluster: {gpus: 2}, parallel: {tp: 2}, "
                       "optimizer: {kind: sparse}}");
                 }),
                 {"parallel.tp"});
}

}  // namespace
}  // namespace stepcast::testing
