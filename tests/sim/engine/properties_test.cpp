#include <doctest/doctest.h>

#include <cmath>
#include <map>
#include <utility>

#include "sim/analysis/throughput.hpp"
#include "sim/base/document.hpp"
#include "sim/engine/simulator.hpp"
#include "sim/job/options.hpp"
#include "sim/plan/cursor.hpp"
#include "sim/plan/planner.hpp"
#include "tests/support/jobs.hpp"
#include "tests/support/random_jobs.hpp"

namespace stepcast::testing {
namespace {

void check_same(const Breakdown& one, const Breakdown& other, double tolerance) {
  for (int line = 0; line < activity_count; ++line) {
    INFO(name_of(static_cast<Activity>(line)));
    CHECK(std::abs(one.seconds[line] - other.seconds[line]) <= tolerance * one.total());
  }
}

void check_same(const StepPrediction& one, const StepPrediction& other) {
  constexpr double rounding = 1e-6;
  CHECK(std::abs(one.seconds / other.seconds - 1) <= rounding);
  check_same(one.breakdown, other.breakdown, rounding);
}

template <class Check>
void for_random_jobs(unsigned seed, int count, int most_gpus, const Check& check) {
  std::mt19937 random(seed);
  while (count > 0) {
    const Job job = count % 5 == 0 ? random_listed_job(random) : random_timed_job(random);
    if (job.cluster.gpus > most_gpus) continue;
    INFO(to_json(to_value(job)));
    check(job, random);
    --count;
  }
}

TEST_CASE("shortcuts give the full run's time, reruns are identical, and the bound lies below") {
  for_random_jobs(1, 150, 512, [](const Job& job, std::mt19937&) {
    const Cluster cluster(job.cluster);
    const Plan plan = make_plan(job, cluster.gpus_per_node());
    Simulator simulator(job, cluster);
    const StepPrediction step = simulator.predict(plan);
    CHECK(step.breakdown.total() == doctest::Approx(step.seconds).epsilon(1e-6).scale(0));
    check_same(step, Simulator(job, cluster, {.shortcuts = false}).predict(plan));

    const BoundedPrediction again = simulator.predict_within(plan, step.seconds);
    CHECK(again.least_seconds > 0);
    REQUIRE(again.prediction);
    CHECK(again.prediction->seconds == step.seconds);
    CHECK(again.prediction->breakdown.seconds == step.breakdown.seconds);
  });
}

TEST_CASE("folding gives the time of all ranks") {
  for_random_jobs(2, 60, 64, [](const Job& job, std::mt19937&) {
    const Cluster cluster(job.cluster);
    const StepPrediction all = predict_step(job, cluster, {.all_ranks = true});
    CHECK(all.rank_classes == job.cluster.gpus);
    check_same(predict_step(job, cluster), all);
  });
}

TEST_CASE("folding stays exact with a straggler or a slow link") {
  for_random_jobs(3, 30, 48, [](Job job, std::mt19937& random) {
    job.cluster.topology = "dgx-a100";
    const int rank = static_cast<int>(random() % job.cluster.gpus);
    if (random() % 2 == 0) {
      job.cluster.stragglers = {{rank, 1.5}};
    } else {
      job.cluster.slow_links = {{rank / 8, "nic" + std::to_string(rank % 8), 3}};
    }
    const Cluster cluster(job.cluster);
    check_same(predict_step(job, cluster), predict_step(job, cluster, {.all_ranks = true}));
  });
}

TEST_CASE("a late rank's delay counts once, the same under folding, shortcuts and tracing") {
  static constexpr double delay_seconds = 100;
  for_random_jobs(7, 30, 48, [](Job job, std::mt19937& random) {
    const double on_time = predict_step(job, Cluster(job.cluster)).seconds;
    job.cluster.stragglers = {{.rank = static_cast<int>(random() % job.cluster.gpus), .delay_ms = 1e3 * delay_seconds}};
    const Cluster cluster(job.cluster);
    const StepPrediction late = predict_step(job, cluster);
    check_same(late, predict_step(job, cluster, {.all_ranks = true, .shortcuts = false}));
    if (job.cluster.gpus == 1) return;
    CHECK(late.seconds >= delay_seconds);
    CHECK(late.seconds <= delay_seconds + 1.5 * on_time);
    const Timeline timeline = Simulator(job, cluster).trace(make_plan(job, cluster.gpus_per_node()));
    CHECK(breakdown_of(timeline).total() == doctest::Approx(late.seconds).epsilon(0.01));
  });
}

TEST_CASE("a large healthy job folds into one class for each stage") {
  const Job job = job_from(R"({"model": {"layers": 8, "hidden": 1024, "heads": 16, "vocab": 8192, "seq": 512},
    "cluster": {"topology": "dgx-h100", "gpus": 98304}, "parallel": {"tp": 4, "pp": 4}})");
  CHECK(predict_step(job, Cluster(job.cluster)).rank_classes == 4);
}

TEST_CASE("irregular periods stand for themselves, and the regular ones fold") {
  const std::string model = "model: {layers: 2, hidden: 1024, heads: 16, vocab: 8192, seq: 512}\n";
  for (const char* rest : {
           "cluster: {topology: gb200-nvl72, gpus: 232}\noptimizer: {kind: lamb}",
           "cluster: {topology: abci-v100, gpus: 440}\noptimizer: {kind: lamb, dwu_num_blocks: 1}",
           "cluster: {topology: dgx-a100, gpus: 84}\noptimizer: {kind: lamb, dwu_group_size: 6}",
           "cluster: {topology: dgx-a100, gpus: 128, stragglers: [{rank: 3, slowdown: 2}, {rank: 99, slowdown: 3}]}\n"
           "parallel: {tp: 4, cp: 4, pp: 2}",
           "cluster: {topology: dgx-a100, gpus: 96, slow_links: [{node: 7, link: nic1, slowdown: 5}]}\n"
           "parallel: {pp: 2}\noptimizer: {distributed_size: 16}",
           "cluster: {topology: dgx-a100, gpus: 32, stragglers: [{rank: 9, slowdown: 2}]}\n"
           "optimizer: {kind: sparse, scheme: topkSA}",
       }) {
    INFO(std::string(rest));
    const Job job = job_from(model + rest);
    const Cluster cluster(job.cluster);
    check_same(predict_step(job, cluster), predict_step(job, cluster, {.all_ranks = true}));
  }
}

TEST_CASE("a straggler is named, not the later stages that it holds up") {
  const Job job = job_from(R"({"model": {"layers": 8, "hidden": 4096, "heads": 16, "vocab": 8192, "seq": 2048},
    "cluster": {"topology": "dgx-a100", "gpus": 64, "stragglers": [{"rank": 21, "slowdown": 1.5}]},
    "batch": {"global": 128}, "parallel": {"tp": 4, "pp": 4}})");
  CHECK(predict_step(job, Cluster(job.cluster)).late_ranks.at(0).rank == 21);
}

TEST_CASE("a timeline holds every operation, and sums to the same breakdown") {
  for_random_jobs(4, 40, 128, [](const Job& job, std::mt19937&) {
    const Cluster cluster(job.cluster);
    const Plan plan = make_plan(job, cluster.gpus_per_node());
    Simulator simulator(job, cluster);
    const StepPrediction step = simulator.predict(plan);
    const Timeline timeline = simulator.trace(plan);
    // A span spreads its slowing evenly, and puts all its waiting first.
    check_same(step.breakdown, breakdown_of(timeline), 0.02);

    std::map<int, Picoseconds> lane_ends;
    std::int64_t kernels = 0;
    bool in_order = true;
    for (const Span& span : timeline.spans) {
      in_order = in_order && span.start >= std::exchange(lane_ends[span.lane], span.end) && span.end >= span.start;
      if (span.kind == SpanKind::kernel && timeline.lanes[span.lane].rank_class == 0) ++kernels;
    }
    CHECK(in_order);
    Cursor cursor(plan, plan.programs.front(), plan.programs.front().variants.back());
    while (const Operation* operation = cursor.next())
      kernels -= std::holds_alternative<Kernel>(operation->body) ? 1 : 0;
    // One that crosses the step's start on a side stream shows at both ends.
    CHECK(kernels >= 0);
    CHECK(kernels < std::ssize(plan.streams));
  });
}

TEST_CASE("a ramp-up's batches share its samples") {
  const Job job = job_from(R"({"model": {"layers": 2, "hidden": 64, "heads": 2, "vocab": 128, "seq": 10},
    "cluster": {"topology": "dgx-a100", "gpus": 2}, "batch": {"global": 8, "rampup": [4, 2, 240]}})");
  CHECK(ramp_batches(job, 100) == std::vector<std::int64_t>{4, 6});
  const std::vector<BatchStep> ramp{{4, 1}, {6, 2}};
  // 30 steps of 1 s, 20 of 2 s, and 10 of 3 s for the last 80 samples.
  CHECK(training_seconds(job, ramp, 3, 3200) == doctest::Approx(100));
  CHECK(training_seconds(job, ramp, 3, 400) == doctest::Approx(10));
  CHECK(throughput_of(job, Cluster(job.cluster).gpu(), 2).tokens_per_second == doctest::Approx(40));
}

}  // namespace
}  // namespace stepcast::testing
