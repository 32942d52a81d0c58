#include <doctest/doctest.h>
#include <fmt/core.h>

#include "sim/base/document.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/paths.hpp"
#include "tests/support/process.hpp"

namespace stepcast::testing {
namespace {

/// Three steps of 100 ms. In each, the GPU computes for `compute_ms`, all-reduces until 80 ms, and updates for 10 ms.
std::string trace_of(int rank, int world_size, int compute_ms) {
  std::string events;
  for (int step = 0; step < 3; ++step) {
    const auto add = [&](const char* category, const std::string& name, int thread, int start_ms, int length_ms,
                         const std::string& arguments) {
      const std::int64_t start_us = 1'700'000'000'000'000 + std::int64_t{1000} * (rank * 7 + step * 100 + start_ms);
      events += fmt::format(R"({}{{"ph":"X","cat":"{}","name":"{}","pid":0,"tid":{},"ts":{},"dur":{},"args":{{{}}}}})",
                            events.empty() ? "" : ",\n", category, name, thread, start_us, 1000 * length_ms, arguments);
    };
    const auto launch = [&](int start_ms) {
      const std::string correlation = fmt::format(R"("correlation":{})", step * 100 + start_ms);
      add("cuda_runtime", "cudaLaunchKernel", 1, start_ms, 0, correlation);
      return correlation;
    };
    add("user_annotation", fmt::format("ProfilerStep#{}", step + 5), 1, 0, 99, "");
    add("user_annotation", "nccl:all_reduce", 1, 2, 1,
        R"("Input Dims":[[1000,2049],[3]],"Input type":["float","int"])");
    add("user_annotation", "Optimizer.step#Adam.step", 1, 4, 1, "");
    add("kernel", "void gemm<float>(int)", 7, 0, compute_ms, launch(0));
    add("kernel", "ncclDevKernel_AllReduce_Sum_f32_RING_LL(int)", 20, compute_ms, 80 - compute_ms, launch(2));
    add("kernel", "adam\xff", 7, 80, 10, launch(4));
  }
  return fmt::format(R"({{"schemaVersion":1,"distributedInfo":{{"rank":{},"world_size":{}}},"traceEvents":[{}]}})",
                     rank, world_size, events);
}

TEST_CASE("a late rank shows as its peers' waiting, and is named") {
  const ScratchFolder folder;
  folder.write("a.json", trace_of(1, 2, 70));
  folder.write("b.json", trace_of(0, 2, 20));
  folder.write("notes.txt", "not a trace");
  const Value result = run_stepcast({"diagnose", folder.path().string(), "--json"}).json();
  CHECK(result.at("ranks.0.kernels") == Value(9));
  CHECK(result.at("ranks.0.nccl_kernels") == Value(3));
  CHECK(result.at("ranks.0.collectives.0.bytes") == Value(4 * 2'049'000));
  CHECK(result.at("ranks.0.collectives.0.waiting_seconds").number() == doctest::Approx(0.05));
  CHECK(result.at("late_rank") == Value(1));
  CHECK(result.at("step_seconds").number() == doctest::Approx(0.1));
  CHECK(result.at("breakdown.waiting_for_peer").number() == doctest::Approx(0.025));
  CHECK(result.at("breakdown.exposed_gradient_sync").number() == doctest::Approx(0.01));
  CHECK(result.at("breakdown.optimizer").number() == doctest::Approx(0.01));
  CHECK(result.at("breakdown.host").number() == doctest::Approx(0.01));
}

TEST_CASE("traces of a few ranks name no culprit") {
  const ScratchFolder folder;
  folder.write("a.json", trace_of(0, 128, 20));
  folder.write("b.json", trace_of(1, 128, 70));
  const Value result = run_stepcast({"diagnose", folder.path().string(), "--json"}).json();
  CHECK(result.at("late_rank").is_null());
  check_mentions(to_json(result.at("findings")), {"2 of 128 ranks"});
}

TEST_CASE("a trace that is cut, doubled or without kernels is refused") {
  const ScratchFolder folder;
  const std::string whole = folder.write("whole.json", trace_of(0, 2, 20)).string();
  const auto error_of = [](std::vector<std::string> arguments) {
    arguments.insert(arguments.begin(), "diagnose");
    const Finished run = run_stepcast(arguments);
    CHECK(run.status == 2);
    return run.err;
  };
  check_mentions(error_of({folder.write("cut.json", trace_of(0, 2, 20).substr(0, 900)).string()}),
                 {"cut.json:", "stops before"});
  check_mentions(
      error_of({folder.write("untimed.json", R"({"traceEvents":[{"ph":"X","cat":"kernel","ts":null}]})").string()}),
      {"untimed.json:1", "no time"});
  check_mentions(error_of({whole, whole}), {"both of rank 0"});
  check_mentions(error_of({whole, "--step", "9"}), {"steps 5 to 7"});
  check_mentions(error_of({folder.write("cpu.json", R"({"traceEvents":[]})").string()}), {"no GPU kernel"});
}

TEST_CASE("a step of 4 s over 40 Gb/s is a fault of the network, not of the settings") {
  const ScratchFolder folder;
  const std::string job = folder
                              .write("job.yaml", R"(
model: {tensors: [{name: all, elements: 110000000, forward_us: 170000, backward_us: 330000}]}
cluster: {topology: abci-v100, gpus: 8, nics_per_node: 1, nic_gbps: 40}
training: {precision: fp32}
optimizer: {kind: ddp}
)")
                              .string();
  const Value sick = run_stepcast({"diagnose", job, "--step-seconds", "4", "--json"}).json();
  CHECK(sick.at("implied_gbytes_per_second").number() == doctest::Approx(0.22).scale(0).epsilon(0.05));
  check_mentions(to_json(sick.at("findings")), {"No bucket size", "all_reduce_perf"});
  CHECK(run_stepcast({"diagnose", job, "--step-seconds", "0.7", "--json"})
            .json()
            .at("implied_gbytes_per_second")
            .is_null());

  const std::string trace = (folder.path() / "own.json").string();
  const double predicted =
      run_stepcast({"simulate", job, "--trace", trace, "--json"}).json().at("step_seconds").number();
  const Value again = run_stepcast({"diagnose", trace, job, "--json"}).json();
  CHECK(again.at("step_seconds").number() == doctest::Approx(predicted).scale(0).epsilon(0.02));
}

}  // namespace
}  // namespace stepcast::testing
