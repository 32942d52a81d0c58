// Prints how the processor time grows with the ranks under --all-ranks, and with the length of an nccl-tests log.
// Exits 1 if the time for each rank or line more than triples, or if folding changes the predicted step.

#include <fmt/core.h>

#include <cmath>
#include <ctime>
#include <functional>
#include <initializer_list>
#include <string>

#include "sim/engine/simulator.hpp"
#include "sim/formats/nccl_tests.hpp"
#include "tests/support/jobs.hpp"
#include "tests/support/nccl_logs.hpp"

namespace stepcast {
namespace {

/// Over these sizes n log n gives 1.7, and the rest is room for the processor's caches.
constexpr double most_growth_of_each = 3;

double seconds_of(const std::function<void()>& work) {
  const std::clock_t start = std::clock();
  work();
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

/// `measure` gives the seconds for a size, or NaN where its result is wrong.
bool grows_slowly(const std::string& title, std::initializer_list<int> sizes,
                  const std::function<double(int)>& measure) {
  fmt::print("{}\n", title);
  bool holds = true;
  double first_each = 0;
  for (const int size : sizes) {
    const double seconds = measure(size);
    fmt::print("{:>9} {:8.3f} s {:8.1f} µs each\n", size, seconds, 1e6 * seconds / size);
    if (first_each == 0) first_each = seconds / size;
    holds = holds && seconds / size <= most_growth_of_each * first_each;
  }
  return holds;
}

double all_ranks_seconds(int gpus, const std::string& faults) {
  const Job job = testing::job_from(fmt::format(
      "{{model: {{layers: 24, hidden: 1024, heads: 16, vocab: 30528, seq: 512, causal: false}}, batch: {{micro: 8}}, "
      "training: {{precision: fp16}}, optimizer: {{kind: lamb}}, cluster: {{topology: dgx-a100, gpus: {}{}}}}}",
      gpus, faults));
  const Cluster cluster(job.cluster);
  double step = 0;
  const double seconds = seconds_of([&] { step = predict_step(job, cluster, {.all_ranks = true}).seconds; });
  return std::abs(step / predict_step(job, cluster).seconds - 1) < 1e-6 ? seconds : NAN;
}

/// As many sweeps as ranks, under one list of devices.
double log_seconds(int ranks) {
  MeasuredSweep sweep{.op = CollectiveOp::all_reduce, .ranks = ranks, .nodes = ranks / 8, .gpu = "NVIDIA H100"};
  for (int index = 0; index < ranks; ++index) sweep.rows.insert(sweep.rows.end(), {{1 << 20, 50}, {1 << 30, 9000}});
  const std::string text = testing::nccl_tests_log(sweep);
  Notes notes;
  NcclTestsLog log;
  const double seconds = seconds_of([&] { log = read_nccl_tests(text, "log", notes); });
  return std::ssize(log.sweeps) == ranks ? seconds : NAN;
}

}  // namespace
}  // namespace stepcast

int main() {
  using namespace stepcast;
  bool holds = grows_slowly("Ranks and sweeps of an nccl-tests log", {2048, 8192, 32'768}, log_seconds);
  holds &= grows_slowly("Ranks of LAMB on BERT-large", {512, 10'240, 40'960},
                        [](int gpus) { return all_ranks_seconds(gpus, ""); });
  holds &= grows_slowly("The same with a straggler", {512, 10'240},
                        [](int gpus) { return all_ranks_seconds(gpus, ", stragglers: [{rank: 9, slowdown: 1.3}]"); });
  return holds ? 0 : 1;
}
