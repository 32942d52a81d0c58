#include <doctest/doctest.h>
#include <fmt/core.h>

#include <array>

#include "sim/analysis/timed_job.hpp"
#include "sim/base/document.hpp"
#include "sim/base/files.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/paths.hpp"
#include "tests/support/process.hpp"

namespace stepcast::testing {
namespace {

using doctest::Approx;

/// ResNet-50's buckets under DistributedDataParallel's cap of 25 MB.
constexpr std::array buckets{2'049'000, 7'875'584, 6'563'840, 6'637'568, 2'431'040};

constexpr double held_sm_share = 2.0 / 108;

struct Recording {
  bool shapes = false;
  bool overlaps = true;
  int micro_batches = 1;
  int autograd_thread = 2;
  bool memory = false;
};

/// One rank of two. A micro-batch has 8 ms of forward kernels with a stall of 2 ms between them, and 1 to 5 ms of
/// backward for the five buckets. Each takes 6 ms to reduce, and the update 1 ms. The host runs ahead but for the
/// stall.
class DdpTrace {
 public:
  explicit DdpTrace(Recording recording) : recording_(recording) {
    for (int step = 0; step < 3; ++step) add_step(step);
  }

  std::string text() const {
    return fmt::format(R"({{"schemaVersion":1,"distributedInfo":{{"rank":0,"world_size":2}},"traceEvents":[{}]}})",
                       events_);
  }

 private:
  void add(const char* category, const std::string& name, int thread, double start_ms, double length_ms,
           const std::string& arguments = "") {
    events_ +=
        fmt::format(R"({}{{"ph":"X","cat":"{}","name":"{}","pid":0,"tid":{},"ts":{},"dur":{},"args":{{{}}}}})",
                    events_.empty() ? "" : ",\n", category, name, thread, 1000 * start_ms, 1000 * length_ms, arguments);
  }

  std::string launch(int thread) {
    const std::string correlation = fmt::format(R"("correlation":{})", ++launches_);
    add("cuda_runtime", "cudaLaunchKernel", thread, host_ms_, 0.001, correlation);
    host_ms_ += 0.01;
    return correlation;
  }

  void compute(int thread, double length_ms) {
    gpu_ms_ = std::max(gpu_ms_, host_ms_);
    add("kernel", "conv", 7, gpu_ms_, length_ms, launch(thread));
    gpu_ms_ += length_ms;
  }

  void reduce(int elements) {
    nccl_ms_ = std::max(nccl_ms_, gpu_ms_);
    add("kernel", "ncclKernel_AllReduce", 20, nccl_ms_, 6,
        launch(recording_.autograd_thread) +
            fmt::format(R"(,"Collective name":"allreduce","In msg nelems":{},"dtype":"Float","Group size":2,)"
                        R"("blocks per SM":{})",
                        elements, held_sm_share));
    nccl_ms_ += 6;
  }

  /// The allocator of the GPU is device type 1, and that of the host 0.
  void allocated(double gigabytes, int device_type = 1) {
    if (!recording_.memory) return;
    events_ += fmt::format(
        R"({}{{"ph":"i","name":"[memory]","pid":0,"tid":1,"ts":{},"args":{{"Total Allocated":{},"Device Type":{}}}}})",
        events_.empty() ? "" : ",\n", 1000 * host_ms_ - 1, gigabytes * 1e9, device_type);
  }

  void add_micro_batch(bool last) {
    allocated(2);
    compute(1, 4);
    host_ms_ = gpu_ms_ + 2;
    allocated(500, 0);
    allocated(62);
    compute(1, 4);
    for (int length_ms = 1; const int elements : buckets) {
      compute(recording_.autograd_thread, length_ms++);
      for (const int part : {elements - 1000, 1000}) {
        add("cpu_op", "torch::autograd::AccumulateGrad", recording_.autograd_thread, host_ms_, 0.001,
            recording_.shapes ? fmt::format(R"("Input Dims":[[{},2]])", part / 2) : "");
        host_ms_ += 0.01;
      }
      if (last && recording_.overlaps) reduce(elements);
    }
  }

  void add_step(int step) {
    const double begin_ms = host_ms_;
    for (int done = 1; done <= recording_.micro_batches; ++done) add_micro_batch(done == recording_.micro_batches);
    for (const int elements : buckets) {
      if (!recording_.overlaps) reduce(elements);
    }
    gpu_ms_ = nccl_ms_;
    allocated(2.1);
    add("user_annotation", "Optimizer.step#SGD.step", 1, host_ms_, 0.005);
    compute(1, 1);
    host_ms_ = gpu_ms_;
    add("user_annotation", fmt::format("ProfilerStep#{}", step), 1, begin_ms, host_ms_ - begin_ms - 0.001);
  }

  Recording recording_;
  std::string events_;
  int launches_ = 0;
  double host_ms_ = 100;
  double gpu_ms_ = 0;
  double nccl_ms_ = 0;
};

/// The part of the backward time that is left without the traffic, which overlaps 14 of its 15 ms.
double backward_kept(int micro_batches = 1) {
  return 1 - (1 - 1 / slowdown_of_a_pass(held_sm_share)) * 14 / 15 / micro_batches;
}

struct Timing {
  Finished run(Recording recording, std::vector<std::string> words = {}) const {
    words.insert(words.begin(),
                 {"diagnose", folder.write("trace.json", DdpTrace(recording).text()), "-o", output, "--json"});
    return run_stepcast(words);
  }
  Value written() const { return parse_json(read_text_file(output), output); }
  double written_total(const char* key, std::size_t most = 1000) const {
    const Value tensors = written().at("model.tensors");
    double total = 0;
    for (const Value& tensor : *tensors.get_if<Value::List>()) {
      if (most-- == 0) break;
      if (const Value* value = tensor.find(key)) total += value->number();
    }
    return total;
  }

  ScratchFolder folder;
  std::string output = folder.path() / "timed.json";
};

TEST_CASE_FIXTURE(Timing, "the buckets that really ran are listed, whatever the cap") {
  const Value calls = run({}).json().at("ranks.0.collectives");
  REQUIRE(calls.get_if<Value::List>()->size() == buckets.size());
  for (int index = 0; const int elements : buckets) CHECK(calls.at(fmt::format("{}.elements", index++)) == elements);
  CHECK(calls.at("0.bus_gbytes_per_second").number() == Approx(4e-9 * buckets[0] / 0.006));
}

TEST_CASE_FIXTURE(Timing, "a trace alone gives a job that tune can search, with stalls and without exposed traffic") {
  const Value timed = run({.shapes = true}).json().at("timed_job");
  CHECK(timed.at("forward_seconds").number() == Approx(0.010).scale(0));
  CHECK(timed.at("backward_seconds").number() == Approx(0.015).scale(0));
  CHECK(timed.at("tensors") == 10);
  const Value job = written();
  CHECK(job.at("model.tensors.2.elements") == buckets[1] - 1000);
  CHECK(job.at("model.tensors.0.backward_us").number() == Approx(1000 * backward_kept()));
  CHECK(job.at("model.tensors.2.backward_us").number() == Approx(2000 * backward_kept()));
  CHECK(job.at("optimizer.kind") == "ddp");
  CHECK(job.at("training.precision") == "fp32");
  CHECK(job.at("cluster.gpus") == 2);
  const Value tuned = run_stepcast({"tune", output, "--cluster", "pcie-workstation", "--json"}).json();
  CHECK(tuned.at("best.step_seconds").number() > 0.025);
}

TEST_CASE_FIXTURE(Timing, "without shapes the buckets are cut up, and held-back ones share the time by size") {
  const double first_bucket_share = buckets[0] / 25'557'032.0;
  for (const bool overlaps : {true, false}) {
    check_mentions(to_json(run({.overlaps = overlaps}).json().at("assumptions")), {"record_shapes"});
    CHECK(written_total("elements") == 25'557'032);
    CHECK(written_total("elements", 8) == buckets[0]);
    CHECK(written_total("backward_us", 8) == Approx(overlaps ? 1000 * backward_kept() : 15'000 * first_bucket_share));
    CHECK(written_total("forward_us") == Approx(10'000));
  }
}

TEST_CASE_FIXTURE(Timing, "the times are one micro-batch's") {
  const Value timed = run({.shapes = true, .micro_batches = 3}).json().at("timed_job");
  CHECK(timed.at("micro_batches") == 3);
  CHECK(timed.at("tensors") == 10);
  CHECK(written_total("backward_us") == Approx(15'000 * backward_kept(3)));
  CHECK(written().at("batch.global") == 6);
  check_mentions(run({.micro_batches = 3}, {"--set", "batch.global=2"}).err, {"3 micro-batches", "batch.global"});
}

TEST_CASE_FIXTURE(Timing, "a job keeps its tensors and settings, and gets the trace's times") {
  const auto time_of_first = [&](const std::string& tensors) {
    run({}, {"--set", "model.tensors=[" + tensors + "]", "--set", "optimizer.kind=lamb"}).json();
    CHECK(written().at("optimizer.kind") == "lamb");
    CHECK(written_total("forward_us") == Approx(10'000));
    CHECK(written_total("backward_us") == Approx(15'000 * backward_kept()));
    return written_total("backward_us", 1) / backward_kept();
  };
  // The first bucket and half of the second.
  CHECK(time_of_first("{name: a, elements: 5986792}, {name: b, elements: 19570240}") == Approx(2000));
  CHECK(time_of_first("{name: a, elements: 1, backward_us: 4}, {name: b, elements: 2, backward_us: 1}") ==
        Approx(12'000));
  CHECK(time_of_first("{name: a, elements: 1}, {name: b, elements: 2}") == Approx(5000));
}

TEST_CASE_FIXTURE(Timing, "on a cluster, the predicted kernels take the traced time with their slowdown") {
  const std::string model = "model={layers: 2, hidden: 1024, heads: 8, vocab: 1000, seq: 128}";
  const Value result = run({}, {"--cluster", "pcie-workstation", "--set", model}).json();
  CHECK(result.at("predicted.step_seconds").number() > 0);
  const Value step = run_stepcast({"simulate", output, "--json"}).json();
  CHECK(step.at("step_seconds").number() == Approx(result.at("timed_job.predicted_seconds").number()).scale(0));
  CHECK(written_total("backward_us") < 14'900);
  CHECK(step.at("breakdown.compute").number() + step.at("breakdown.compute_slowed_by_overlap").number() ==
        Approx(0.025).scale(0).epsilon(0.02));
}

TEST_CASE_FIXTURE(Timing, "without a cluster, what traffic cost the kernels still counts once") {
  run({}).json();
  // As in the trace, traffic runs from the first bucket to the end of the pass.
  const Value step =
      run_stepcast({"simulate", output, "--set", "cluster={topology: dgx-a100, gpus_per_node: 1, nic_gbps: 10}",
                    "--set", "optimizer.bucket_cap_mb=7", "--json"})
          .json();
  CHECK(step.at("breakdown.compute").number() + step.at("breakdown.compute_slowed_by_overlap").number() ==
        Approx(0.025).scale(0).epsilon(0.005));
}

TEST_CASE_FIXTURE(Timing, "activations come from the trace or the job, and without them no fit is claimed") {
  const auto simulate = [&](const char* flag = "--json") {
    return run_stepcast({"simulate", output, "--cluster", "pcie-workstation", flag});
  };
  check_mentions(run({}).err, {"profile_memory=True"});
  CHECK(simulate().json().at("memory.fits").is_null());
  check_mentions(simulate("--gpus=2").out, {"may not fit"});
  const std::vector<std::string> job{output, "--cluster", "pcie-workstation", "--json"};
  const auto run_on_job = [&](std::vector<std::string> words) {
    words.insert(words.end(), job.begin(), job.end());
    return run_stepcast(words).json();
  };
  CHECK(run_on_job({"tune"}).at("recommended.fits").is_null());
  CHECK(run_on_job({"sweep", "--over", "optimizer.bucket_cap_mb=25,50"}).at("rows.0.fits").is_null());

  for (const bool shapes : {true, false}) {
    run({.shapes = shapes, .memory = true}).json();
    CHECK(written().at("model.activation_bytes").number() == Approx(60e9));
    CHECK(simulate().json().at("memory.fits") == false);
  }

  run({}, {"--set", "model={layers: 2, hidden: 1024, heads: 8, vocab: 1000, seq: 128}"}).json();
  CHECK(written().at("model.activation_bytes").number() > 2 * 128 * 1024 * 34);
  CHECK(simulate().json().at("memory.fits") == true);
}

TEST_CASE_FIXTURE(Timing, "times that a job cannot hold, or a trace does not show, are refused") {
  const auto refusal = [&](const Finished& finished) {
    CHECK(finished.status == 2);
    CHECK_FALSE(std::filesystem::exists(output));
    return finished.err;
  };
  check_mentions(refusal(run({.autograd_thread = 1})), {"trace.json", "backward pass"});
  check_mentions(refusal(run({}, {"--set", "model={layers: 2, hidden: 64, heads: 2, vocab: 100, seq: 16}", "--set",
                                  "parallel.tp=2"})),
                 {"data-parallel only"});
  check_mentions(refusal(run_stepcast({"diagnose", "--cluster", "dgx-a100", "--step-seconds", "1", "-o", output})),
                 {"needs a profiler trace"});
}

}  // namespace
}  // namespace stepcast::testing
