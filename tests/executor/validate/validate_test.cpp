#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "executor/device/host.hpp"
#include "executor/measure/rig.hpp"
#include "executor/run/measured_timeline.hpp"
#include "executor/run/statistics.hpp"
#include "executor/validate/rehearsal.hpp"
#include "executor/validate/verdict.hpp"
#include "sim/base/document.hpp"
#include "sim/engine/simulator.hpp"
#include "sim/plan/cursor.hpp"
#include "sim/plan/planner.hpp"
#include "tests/executor/validate/machines.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/paths.hpp"
#include "tests/support/process.hpp"

namespace stepcast::executor {
namespace {

using doctest::Approx;
using testing::native_job;
using testing::on_ranks;
using testing::small_model;

TEST_CASE("The load runs every kernel and transfer of the passes, in the plan's order") {
  for (const char* settings :
       {"cluster: {gpus: 4}\nparallel: {tp: 2, pp: 2, sequence_parallel: true}\nbatch: {global: 2}",
        "cluster: {gpus: 2}\nparallel: {cp: 2}"}) {
    CAPTURE(settings);
    const Job job = native_job(std::string(settings) + "\noptimizer: {kind: megatron}");
    const Plan plan = make_plan(job, 8);
    using Kernels = std::vector<const Operation*>;
    const auto is_models = [](const Operation& operation) {
      const auto* kernel = std::get_if<Kernel>(&operation.body);
      const auto* call = std::get_if<Collective>(&operation.body);
      return (kernel != nullptr && std::holds_alternative<PricedOnly>(kernel->action)) ||
             (call != nullptr && !call->output.exists());
    };
    const std::vector<Kernels> ran = on_ranks(job.cluster.gpus, [&](const Machine& machine) {
      Rig rig(machine, job, plan);
      rig.warm_up();
      Kernels found;
      for (const TimedInstruction& timed : rig.trace_step()) {
        if (is_models(*timed.instruction->operation)) found.push_back(timed.instruction->operation);
      }
      return found;
    });
    for (int rank = 0; rank < job.cluster.gpus; ++rank) {
      Kernels planned;
      Cursor cursor(plan, plan.program_of(rank), plan.program_of(rank).variants.back());
      while (const Operation* operation = cursor.next()) {
        if (is_models(*operation)) planned.push_back(operation);
      }
      CHECK(planned.size() > 20);
      CHECK((ran[rank] == planned));
    }
  }
}

void check_stand_ins(const Job& job) {
  const Cluster cluster(job.cluster);
  const Plan plan = make_plan(job, cluster.gpus_per_node());
  const Timeline predicted = Simulator(job, cluster).trace(plan);
  double expected = 0;
  for (const Span& span : predicted.spans) {
    if (span.kind == SpanKind::transfer && predicted.class_of(span).first_rank == 0)
      expected += to_seconds(span.duration());
  }
  double stood_in = 0;
  Timeline traced;
  const auto stand_in = stand_ins_for(job, cluster, plan, predicted);
  on_ranks(1, [&](const Machine& machine) {
    Rig rig(machine, job, plan, {.stand_in = [&](const Operation& operation, std::int64_t bytes) {
              stood_in += stand_in(operation, bytes).seconds;
              return stand_in(operation, bytes);
            }});
    rig.warm_up();
    traced = gather_timeline(rig.rank(), rig.trace_step());
    return 0;
  });
  for (const Span& span : traced.spans) {
    const bool is_collective = traced.text(span.name).starts_with("reduce_scatter");
    if (is_collective) CHECK(span.kind == SpanKind::transfer);
  }
  CHECK(std::ranges::count(traced.spans, SpanKind::transfer, &Span::kind) > 0);
  CHECK(expected > 0);
  CHECK(stood_in == Approx(expected).scale(0));
}

TEST_CASE("A rehearsal's stand-ins take the predicted step's time in traffic") {
  check_stand_ins(native_job(
      "cluster: {topology: dgx-a100, gpus: 64}\nparallel: {tp: 2}\noptimizer: {kind: adam, bucket_cap_mb: 0.02}"));
  // The last buckets go as one group, and take longer than alone because eight ranks share the NIC.
  check_stand_ins(
      native_job("cluster: {topology: dgx-a100, gpus: 32, nics_per_node: 1}\n"
                 "optimizer: {kind: adam, bucket_cap_mb: 0.002, distributed_size: 8, overlap_param_sync: true}"));
}

TEST_CASE("Intervals follow Student's t, and spreads the quartiles") {
  const std::vector<double> samples{9, 10, 11};
  CHECK(estimate(samples).mean == 10);
  CHECK(estimate(samples).half_width == Approx(4.302653 / std::sqrt(3)));
  CHECK(std::isinf(estimate(std::span(samples).first(1)).half_width));
  CHECK(summarise({12, 8, 10, 1000, 9}).value == 10);
  CHECK(summarise({12, 8, 10, 1000, 9}).spread == Approx(0.3));
}

TEST_CASE("One disturbed round in five moves neither the estimate nor its interval") {
  for (const double disturbed : {12.0, 1000.0}) {
    const Estimate rounds = trimmed_estimate({10, disturbed, 9, 11, 8});
    CHECK(rounds.mean == 10);
    CHECK(rounds.half_width == Approx(4.302653 * std::sqrt(4.0 / 6)));
  }
  CHECK(trimmed_estimate({9, 10, 14}).mean == 11);
}

Outcome outcome_of(double predicted, double measured, double half_width = 0.001) {
  return {.contender = {"baseline", {}}, .predicted_seconds = predicted, .measured_seconds = {measured, half_width}};
}

const DeviceInfo h100{.name = "NVIDIA H100 80GB HBM3", .sm_count = 132};
Gpu described_h100() { return Cluster(ClusterChoice{.topology = "dgx-h100"}).gpu(); }

TEST_CASE("A miss beyond the tolerance fails, and names the phase that holds most of it") {
  Outcome slow_link = outcome_of(1, 4);
  slow_link.predicted_phases = {0.6, 0.1, 0.3, 0};
  slow_link.measured_phases = {{{0.65}, {0.1}, {3.25}, {0}}};
  const Verdict verdict = judge({.outcomes = {outcome_of(1.09, 1), slow_link}, .device = h100}, described_h100(), 0.1);
  REQUIRE(verdict.failures.size() == 1);
  CHECK(verdict.failures[0].find("in communication: 300") != std::string::npos);
  CHECK(verdict.ordered_pairs == 1);
  CHECK(verdict.swapped_pairs == 1);
  CHECK(judge({.outcomes = {outcome_of(1, 1.05, 0.1), outcome_of(1.05, 1)}, .device = h100}, described_h100(), 0.1)
            .ordered_pairs == 0);
}

TEST_CASE("A miss is put down to the host only where its launches have changed that way, and by enough") {
  const auto advice = [](double predicted, double calibrated_us, double measured_us) {
    Outcome outcome = outcome_of(predicted, 1);
    outcome.predicted_phases = {0.5, 0.1, 0, predicted - 0.6};
    outcome.measured_phases = {{{0.5}, {0.1}, {0}, {0.4}}};
    const HostSpeed host{calibrated_us * 1e-6, {measured_us * 1e-6}};
    return judge({.outcomes = {outcome}, .device = h100, .host = host}, described_h100(), 0.1).failures.at(0);
  };
  testing::check_mentions(advice(1.48, 11.1, 7.5), {"+48.0%", "11.1 us in the calibration and 7.5 us now"});
  testing::check_mentions(advice(0.7, 7.5, 11.1), {"-30.0%", "host's speed has changed"});
  testing::check_mentions(advice(1.48, 7.9, 7.5), {"measures its kernels"});
  testing::check_mentions(advice(1.48, 7.5, 11.1), {"measures its kernels"});
}

TEST_CASE("A cluster whose bandwidth is wrong tenfold, either way, fails and points at communication") {
  const auto step_at = [](double nic_gbps) {
    Job job = testing::job_from(R"(
model: {layers: 24, hidden: 1024, heads: 16, vocab: 30528, seq: 512}
cluster: {topology: dgx-h100, gpus: 16, nics_per_node: 1}
batch: {micro: 8}
training: {precision: fp16, software: native}
optimizer: {kind: lamb})");
    job.cluster.nic_gbps = nic_gbps;
    return predict_step(job, Cluster(job.cluster));
  };
  const auto failures = [&](double described_gbps, double real_gbps) {
    const StepPrediction predicted = step_at(described_gbps);
    const StepPrediction real = step_at(real_gbps);
    Outcome outcome = outcome_of(predicted.seconds, real.seconds);
    outcome.predicted_phases = phases_of(predicted.breakdown);
    std::ranges::transform(phases_of(real.breakdown), outcome.measured_phases.begin(),
                           [](double seconds) { return Estimate{seconds}; });
    return judge({.outcomes = {outcome}, .device = h100}, described_h100(), 0.1).failures;
  };
  CHECK(failures(100, 100).empty());
  testing::check_mentions(failures(400, 40), {"predicted -", "in communication", "bandwidth"});
  testing::check_mentions(failures(40, 400), {"predicted +", "in communication", "bandwidth"});
}

TEST_CASE("A step that only the executor or only the reference skips fails") {
  for (const std::int64_t skipped : {0, 2}) {
    const WeightCheck weights{.errors = {{.skipped_steps = skipped}}, .steps = 21, .skipped_steps = 1};
    const Contest contest{.outcomes = {outcome_of(1, 1)}, .device = h100, .weights = weights};
    testing::check_mentions(judge(contest, described_h100(), 0.1).failures, {"of 21 steps and the reference 1"});
  }
}

TEST_CASE("What is not a number fails") {
  constexpr double nan = std::numeric_limits<double>::quiet_NaN();
  const WeightCheck weights{.errors = {{nan, nan}, {}}, .steps = 20};
  const Contest contest{.outcomes = {outcome_of(1, 1), outcome_of(1, nan)}, .device = h100, .weights = weights};
  CHECK(judge(contest, described_h100(), 0.1).failures.size() == 2);
}

TEST_CASE("Times from another device, or a shared one, are not judged") {
  for (const DeviceInfo& device :
       {DeviceInfo{.name = "a processor", .is_cpu = true}, DeviceInfo{.name = "NVIDIA H200", .sm_count = 132},
        DeviceInfo{.name = h100.name, .is_shared = true, .sm_count = 132}}) {
    const Verdict verdict = judge({.outcomes = {outcome_of(1, 50)}, .device = device}, described_h100(), 0.1);
    CHECK_FALSE(verdict.why_incomparable.empty());
    CHECK(verdict.failures.empty());
  }
}

TEST_CASE("validate on a GPU preset with the CPU prints both times, and lets the weights decide") {
  const testing::ScratchFolder folder;
  const std::string job =
      folder.write("job.yaml", std::string(small_model) + "cluster: {topology: dgx-a100}\noptimizer: {kind: ddp}");
  const Value json = testing::run_stepcast({"validate", job, "--backend", "cpu", "--time-budget", "0.01", "--trace",
                                            folder.path() / "step.json", "--json"})
                         .json();
  CHECK(json.at("comparable") == Value(false));
  CHECK(json.at("passed") == Value(true));
  CHECK(json.at("candidates.0.predicted_seconds").number() > 0);
  CHECK(json.at("candidates.0.measured_seconds").number() > 0);
  CHECK(json.at("candidates.0.weights.share_of_update").number() < 0.01);
  CHECK(std::filesystem::exists(folder.path() / "step.json"));
  CHECK(std::filesystem::exists(folder.path() / "step.predicted.json"));
}

TEST_CASE("validate exits 1 and points at communication when the cluster's link is not the real one") {
  const testing::ScratchFolder folder;
  // A kilobyte a millisecond: no real link between two local ranks is within a factor of ten of that.
  const std::string cluster = folder.write("slow.json", R"({"extends": "pcie-workstation", "node": {"gpus": 1},
    "gpu": {"name": "cpu"}, "network": {"nic_gbps": 0.001}, "measured": {"device": "cpu", "cpu": true}})");
  const std::string job = folder.write("job.yaml", std::string(small_model) + "optimizer: {kind: ddp}");
  const testing::Finished run =
      testing::run_stepcast({"validate", job, "--cluster", cluster, "--backend", "cpu", "--ranks", "2", "--time-budget",
                             "0.01", "--trace", folder.path() / "step.json"});
  if (run.status == 3 || allowed_cores().size() < 2) {
    CHECK((run.err + run.out).find(run.status == 3 ? "MPI" : "share a core") != std::string::npos);
    return;
  }
  CHECK(run.status == 1);
  CHECK(run.err.find("Most of that is in communication") != std::string::npos);
}

TEST_CASE("tune --measure wants the job's own number of ranks") {
  const testing::ScratchFolder folder;
  const std::string job = folder.write(
      "job.yaml", std::string(small_model) + "cluster: {topology: dgx-a100, gpus: 16}\noptimizer: {kind: ddp}");
  const testing::Finished run = testing::run_stepcast({"tune", job, "--measure", "2", "--backend", "cpu"});
  CHECK(run.status == 2);
  CHECK(run.err.find("--rehearse") != std::string::npos);
}

TEST_CASE("tune --measure gives the shortfall as JSON where nothing fits") {
  const testing::ScratchFolder folder;
  const std::string job = folder.write("job.yaml",
                                       "model: {tensors: [{name: w, elements: 20000000000}]}\n"
                                       "cluster: {topology: dgx-a100, gpus: 1}\noptimizer: {kind: ddp}");
  const testing::Finished run = testing::run_stepcast({"tune", job, "--measure", "2", "--backend", "cpu", "--json"});
  CHECK(run.status == 1);
  const Value result = parse_json(run.out, "standard output");
  CHECK(result.at("shortfall.peak_bytes").number() > result.at("shortfall.limit_bytes").number());
}

}  // namespace
}  // namespace stepcast::executor
