// Writes a profiler trace of 1 GB, plain and gzipped, and measures what `stepcast diagnose` takes to read it.
// Usage: bench-trace [MEGABYTES]. Exits 1 if it takes 500 MB of memory or misses a kernel.

#include <fmt/core.h>
#include <sys/resource.h>
#include <zlib.h>

#include <chrono>
#include <cstdio>
#include <memory>

#include "sim/base/text.hpp"
#include "tests/support/paths.hpp"
#include "tests/support/process.hpp"

namespace stepcast {
namespace {

constexpr double most_megabytes = 500;
constexpr int kernels_in_step = 1500;
constexpr int kernels_in_bucket = 100;

/// Data-parallel steps with the fields and the mix of events of PyTorch 2's profiler: for each kernel, four operators,
/// two calls of the runtime and three flow events.
class TraceWriter {
 public:
  TraceWriter(const std::string& path, bool gzipped) : file_(gzopen(path.c_str(), gzipped ? "wb1" : "wbT"), gzclose) {
    if (!file_) throw std::runtime_error(path + " cannot be written");
  }

  /// Returns the number of kernels.
  std::int64_t write(double bytes) {
    put(R"({"schemaVersion": 1, "distributedInfo": {"rank": 0, "world_size": 8}, "traceEvents": [)");
    for (int step = 0; static_cast<double>(written_bytes_) < bytes; ++step) write_step(step);
    put(R"({"name": "Record Window End", "ph": "i", "pid": "", "tid": "", "ts": 0}]})");
    return kernels_;
  }

 private:
  static constexpr int main_thread = 2910249;
  static constexpr int autograd_thread = 2919752;

  void put(const std::string& text) {
    if (gzwrite(file_.get(), text.data(), static_cast<unsigned>(text.size())) <= 0)
      throw std::runtime_error("the trace cannot be written; is the disk full?");
    written_bytes_ += std::ssize(text);
  }

  void span(const char* category, std::string_view name, int thread, double start_us, double length_us,
            const std::string& arguments = R"("Ev Idx": 0)") {
    put(fmt::format(R"({{"ph": "X", "cat": "{}", "name": "{}", "pid": {}, "tid": {}, "ts": {:.3f}, "dur": {:.3f}, )"
                    R"("args": {{"External id": {}, {}}}}},)"
                    "\n",
                    category, name, thread < main_thread ? 0 : main_thread, thread, start_us, length_us, correlation_,
                    arguments));
  }

  void flow(char phase, int thread) {
    put(fmt::format(R"({{"ph": "{}", "id": {}, "pid": {}, "tid": {}, "ts": {:.3f}, "cat": "ac2g", "name": "ac2g"}},)"
                    "\n",
                    phase, correlation_, main_thread, thread, now_us_));
  }

  void kernel(int thread, int stream, const std::string& name, const std::string& arguments = "") {
    for (const char* call : {"cudaStreamIsCapturing", "cudaLaunchKernel"}) {
      span("cuda_runtime", call, thread, now_us_, 3, fmt::format(R"("cbid": 211, "correlation": {})", ++correlation_));
      flow('f', thread);
    }
    flow('s', thread);
    span("kernel", name, stream, now_us_ + 10, 38,
         fmt::format(R"("queued": 0, "device": 0, "context": 1, "stream": {}, "correlation": {}, )"
                     R"("registers per thread": 96, "shared memory": 49152, "blocks per SM": 0.59, )"
                     R"("grid": [64, 1, 1], "block": [128, 1, 1], "est. achieved occupancy %": 4{})",
                     stream, correlation_, arguments));
    ++kernels_;
  }

  void write_step(int step) {
    const double begin_us = now_us_;
    for (int index = 1; index <= kernels_in_step; ++index, now_us_ += 40) {
      const bool backward = index > kernels_in_step / 3;
      const int thread = backward ? autograd_thread : main_thread;
      for (const char* name : {"aten::linear", "aten::t", "aten::addmm",
                               backward && index % 5 == 0 ? "torch::autograd::AccumulateGrad" : "aten::empty"}) {
        span("cpu_op", name, thread, now_us_, 8,
             R"("Input Dims": [[512, 1024], [1024]], "Input type": ["float", "float"], "Sequence number": 1080)");
      }
      kernel(
          thread, 7,
          fmt::format("void cutlass::Kernel<cutlass_80_tensorop_s1688gemm_64x{}_16x6_nn_align4>(Params)", index % 200));
      if (!backward || index % kernels_in_bucket != 0) continue;
      span("user_annotation", "nccl:all_reduce", thread, now_us_, 8);
      kernel(thread, 20, "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
             R"(, "Collective name": "allreduce", "In msg nelems": 10485760, "Group size": 8, "dtype": "Float", )"
             R"("Process Group Description": "default_pg", "Process Group Ranks": "[0, 1, 2, 3, 4, 5, 6, 7]")");
    }
    span("user_annotation", fmt::format("ProfilerStep#{}", step), main_thread, begin_us, now_us_ - begin_us - 1);
  }

  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
  std::int64_t written_bytes_ = 0;
  std::int64_t kernels_ = 0;
  std::int64_t correlation_ = 0;
  double now_us_ = 4458676416788;
};

bool measure(double megabytes, bool gzipped) {
  const testing::ScratchFolder folder;
  const std::string path = folder.path() / (gzipped ? "trace.json.gz" : "trace.json");
  const std::int64_t kernels = TraceWriter(path, gzipped).write(megabytes * 1e6);
  const auto start = std::chrono::steady_clock::now();
  const Value report = testing::run_stepcast({"diagnose", path, "-o", folder.path() / "job.json", "--json"}).json();
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  rusage children{};
  getrusage(RUSAGE_CHILDREN, &children);
  const double peak_megabytes = static_cast<double>(children.ru_maxrss) * 1024 / 1e6;
  const bool found_all = report.at("ranks.0.kernels") == Value(kernels);
  fmt::print("{}: {:.0f} MB on disk, {} kernels{}, {:.1f} s; largest resident memory so far {:.0f} MB\n",
             gzipped ? "gzipped" : "plain", static_cast<double>(std::filesystem::file_size(path)) / 1e6, kernels,
             found_all ? "" : " (NOT all found)", taken.count(), peak_megabytes);
  return found_all && peak_megabytes < most_megabytes;
}

}  // namespace
}  // namespace stepcast

int main(int count, char** words) try {
  const double megabytes = count > 1 ? stepcast::parse_number(words[1]).value_or(0) : 1000;
  if (!(megabytes > 0)) throw std::runtime_error("usage: bench-trace [MEGABYTES]");
  const bool plain = stepcast::measure(megabytes, false);
  return stepcast::measure(megabytes, true) && plain ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 2;
}
