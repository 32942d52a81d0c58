#include "executor/measure/calibrate.hpp"

#include <doctest/doctest.h>
#include <sched.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "executor/device/host.hpp"
#include "executor/measure/probes.hpp"
#include "sim/base/document.hpp"
#include "sim/cluster/calibration.hpp"
#include "sim/cluster/cluster_file.hpp"
#include "sim/engine/simulator.hpp"
#include "tests/executor/validate/machines.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/paths.hpp"

namespace stepcast::executor {

// The linker finds these two before the library's, whose probes take half a minute to time.

std::vector<Job> transformer_probes(Backend /*backend*/) { return {testing::native_job("cluster: {gpus: 1}")}; }

std::vector<Job> optimizer_probes(Backend /*backend*/, int ranks) {
  return {testing::native_job("cluster: {gpus: " + std::to_string(ranks) + "}\noptimizer: {kind: lamb}")};
}

namespace {

using namespace testing;

bool is_time(const Measured& figure) { return figure.value > 0 && std::isfinite(figure.value) && figure.spread >= 0; }

void check_kernels(const Calibration& measured, std::int64_t own_width) {
  std::set<std::string> kinds;
  bool has_own_shape = false;
  for (const KernelSample& sample : measured.kernels) {
    CHECK(is_time(sample.seconds));
    kinds.insert(sample.kernel);
    has_own_shape |= sample.kernel == "gemm" && std::ranges::count(sample.shape, own_width) > 0;
  }
  for (const char* kind : {"gemm", "attention", "attention backward", "memory", "LAMB moments", "LAMB apply"})
    CHECK_MESSAGE(kinds.contains(kind), std::string(kind));
  CHECK(has_own_shape);
}

void check_traffic(const MachineCalibration& result) {
  std::set<CollectiveOp> ops;
  for (const MeasuredSweep& sweep : result.sweeps) {
    ops.insert(sweep.op.value());
    CHECK(sweep.ranks == 2);
    CHECK(std::ranges::is_sorted(sweep.rows, {}, &MeasuredTime::bytes));
    CHECK(sweep.rows.front().time_us > 0);
  }
  CHECK(ops.size() == 5);
  CHECK(result.fitted.fitted_any());
  const std::vector<RecordedFigure>& figures = result.fitted.spec.gpu.calibration->figures;
  for (const char* name : {"copy_gbytes_per_second", "two_concurrent_all_reduces_slowdown",
                           "compute_beside_all_reduce_slowdown", "all_reduce_beside_compute_slowdown"}) {
    const auto found = std::ranges::find(figures, name, &RecordedFigure::name);
    CHECK_MESSAGE((found != figures.end() && is_time(found->measured)), std::string(name));
  }
}

TEST_CASE("CPU ranks measure kernels and collectives, into a cluster file that serves more nodes") {
  const int ranks = std::min(2, static_cast<int>(allowed_cores().size()));
  Job job = job_from("model: {layers: 1, hidden: 48, heads: 2, vocab: 64, seq: 16}\ncluster: {gpus: 2}");
  const MachineCalibration result = on_ranks(ranks, [&](const Machine& machine) {
                                      Notes notes;
                                      return calibrate_machine(machine, {.job = job}, notes);
                                    }).front();
  if (ranks == 2) check_traffic(result);

  const ScratchFolder folder;
  const std::string path = folder.write("mine.json", to_json(to_short_cluster_file(result.fitted.spec)));
  job = native_job("cluster: {topology: " + path + ", gpus: 200}\noptimizer: {kind: lamb}");
  const Cluster cluster(job.cluster);
  REQUIRE(cluster.gpu().calibration != nullptr);
  CHECK(cluster.gpu().calibration->is_cpu);
  CHECK(cluster.gpu().calibration->ranks == ranks);
  check_kernels(*cluster.gpu().calibration, 3 * 48);
  const StepPrediction step = predict_step(job, cluster);
  CHECK(std::isfinite(step.seconds));
  CHECK(step.breakdown[Activity::exposed_gradient_sync] > 0);
}

TEST_CASE("Ranks that are confined to one core measure nothing, however many the machine has") {
  const auto confined = [core = allowed_cores().front()](const Machine& machine) {
    cpu_set_t only{};
    CPU_SET(core, &only);
    sched_setaffinity(0, sizeof only, &only);
    Notes notes;
    return input_error_of([&] { calibrate_machine(machine, {}, notes); });
  };
  for (const std::string& error : on_ranks(2, confined)) check_mentions(error, {"share a core"});
}

}  // namespace
}  // namespace stepcast::executor
