// Usage: bench-executor [cpu|cuda]
// Prints each kernel's memory rate beside a plain copy's, and the time of whole optimizer steps on one rank.

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>

#include <functional>
#include <string_view>
#include <tuple>

#ifdef STEPCAST_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

#include "executor/network/thread_network.hpp"
#include "executor/run/backend.hpp"
#include "executor/run/gradients.hpp"
#include "executor/run/local_job.hpp"
#include "executor/state/load.hpp"
#include "kernels/cpu/run.hpp"
#include "sim/base/document.hpp"
#include "sim/model/tensors.hpp"

namespace stepcast::executor {
namespace {

using kernels::Formats;
using kernels::Type;

constexpr int warm_up_runs = 2;
constexpr int timed_runs = 9;
/// Bytes read plus written by a device copy on the H100 on which the targets were set.
constexpr double h100_copy_bytes_per_second = 3023e9;

double median_of(const std::function<double()>& run) {
  std::array<double, warm_up_runs + timed_runs> seconds{};
  std::ranges::generate(seconds, run);
  std::sort(seconds.begin() + warm_up_runs, seconds.end());
  return seconds[warm_up_runs + timed_runs / 2];
}

class Stopwatch {
 public:
  explicit Stopwatch(Device& device) : device_(device), start_(device.add_event(true)), end_(device.add_event(true)) {}

  double seconds_of(const std::function<void()>& queue_work) {
    device_.finish_all();
    device_.record(start_, Stream::main);
    queue_work();
    device_.record(end_, Stream::main);
    device_.finish_all();
    return device_.seconds_between(start_, end_);
  }

 private:
  Device& device_;
  Event start_;
  Event end_;
};

void copy_plainly([[maybe_unused]] Backend backend, std::byte* to, const std::byte* from, std::int64_t bytes) {
#ifdef STEPCAST_HAS_CUDA
  if (backend == Backend::cuda) {
    if (cudaMemcpy(to, from, bytes, cudaMemcpyDeviceToDevice) == cudaSuccess && cudaDeviceSynchronize() == cudaSuccess)
      return;
    throw MachineError("the device copy failed");
  }
#endif
  const int threads = kernels::cpu::available_threads();
#pragma omp parallel for
  for (int part = 0; part < threads; ++part) {
    const std::int64_t begin = bytes * part / threads;
    std::memcpy(to + begin, from + begin, bytes * (part + 1) / threads - begin);
  }
}

/// Five arrays far larger than any cache, and the little else that the kernels read.
class KernelBench {
 public:
  KernelBench(Backend backend, Network& network)
      : backend_(backend),
        elements_(std::int64_t{1} << (backend == Backend::cuda ? 29 : 26)),
        device_(open_device(backend, network)),
        arena_(*device_),
        stopwatch_(*device_) {
    for (void*& array : arrays_) array = device_->allocate(4 * elements_ + 16, false);
    const kernels::Group group{
        .lr = 1e-6F, .beta1 = 0.9F, .beta2 = 0.999F, .gradient_share = 0.1F, .square_share = 1e-3F, .eps = 1e-8F};
    const kernels::Control control{1, 0, 1};
    const kernels::Counters counters;
    group_ = arena_.copy_of<kernels::Group>({&group, 1});
    control_ = arena_.copy_of<kernels::Control>({&control, 1});
    counters_ = arena_.copy_of<kernels::Counters>({&counters, 1});
  }

  /// Returns the copy's rate.
  double run() {
    randomise(0, Type::fp32);
    copy_rate_ = 8.0 * static_cast<double>(elements_) / median_of([&] {
                   const auto start = std::chrono::steady_clock::now();
                   copy_plainly(backend_, static_cast<std::byte*>(arrays_[1]), static_cast<std::byte*>(arrays_[0]),
                                4 * elements_);
                   return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
                 });
    fmt::print("{}, {} elements\n\n{:<38}{:>8}{:>10}{:>9}\n", device_->info().name, elements_, "Kernel", "B/elem",
               "GB/s", "of copy");
    print("copy", 8, copy_rate_);
    const Formats halves{Type::fp16, Type::fp16};
    const Formats brain{Type::bf16, Type::bf16};
    measure("flatten fp16 with norm", 4, kernels::Convert{table(halves, false, 1), 0.5F});
    measure("flatten bf16 to fp32", 6, kernels::Convert{table({Type::bf16, Type::fp32}, false, 0)});
    measure("unpack bf16", 4, kernels::Convert{table(brain, false, 0)});
    measure("unpack fp32 to bf16", 6, kernels::Convert{table({Type::fp32, Type::bf16}, false, 0)});
    measure("norm bf16", 2, kernels::Squares{table({Type::bf16}, false, 1)});
    measure("Adam, bf16 gradients and weights", 28, kernels::Adam{table(brain, true, 0)});
    measure("Adam, fp32 gradients and weights", 32, kernels::Adam{table({}, true, 0)});
    measure("Adam, remainders", 26, kernels::Adam{table({Type::bf16, Type::bf16, Type::remainder}, true, 0)});
    measure("Adam, bf16, misaligned", 28, kernels::Adam{table(brain, true, 0, 1)});
    measure("LAMB moments with norms", 22, kernels::LambMoments{table(halves, true, 2)});
    measure("LAMB apply", 18, kernels::LambApply{table(halves, true, 0), arena_.zeros<float>(2)});
    return copy_rate_;
  }

 private:
  void randomise(int array, Type type) {
    const kernels::Segment segment = copy_segment({}, {arrays_[array], type}, elements_ + 1);
    device_->launch(kernels::Generate{arena_.place({&segment, 1}).table, counters_, static_cast<std::uint64_t>(array)},
                    Stream::main);
    device_->finish_all();
  }

  /// Also fills the arrays. The second moments start as zeros, and get their values while the kernel warms up.
  kernels::Table table(Formats formats, bool updates, int totals, int skew = 0) {
    randomise(0, formats.input);
    randomise(1, formats.output);
    randomise(2, Type::fp32);
    kernels::Segment segment{kernels::advanced(arrays_[0], formats.input, skew),
                             arrays_[1],
                             nullptr,
                             nullptr,
                             nullptr,
                             elements_,
                             0,
                             group_,
                             nullptr,
                             0.01F};
    segment.formats = formats;
    if (updates)
      std::tie(segment.master, segment.exp_avg, segment.exp_avg_sq) = std::tie(arrays_[2], arrays_[3], arrays_[4]);
    return arena_.place({&segment, 1}, totals, control_).table;
  }

  void measure(std::string_view name, int bytes, const kernels::Launch& launch) {
    const double seconds =
        median_of([&] { return stopwatch_.seconds_of([&] { device_->launch(launch, Stream::main); }); });
    print(name, bytes, static_cast<double>(bytes * elements_) / seconds);
  }

  void print(std::string_view name, int bytes, double rate) const {
    fmt::print("{:<38}{:>8}{:>10.1f}{:>8.0f}%\n", name, bytes, rate / 1e9, 100 * rate / copy_rate_);
  }

  Backend backend_;
  std::int64_t elements_;
  std::unique_ptr<Device> device_;
  Arena arena_;
  Stopwatch stopwatch_;
  std::array<void*, 5> arrays_{};
  const kernels::Group* group_ = nullptr;
  const kernels::Control* control_ = nullptr;
  const kernels::Counters* counters_ = nullptr;
  double copy_rate_ = 0;
};

struct StepCase {
  const char* name;
  const char* model;
  const char* precision;
  const char* optimizer;
  int floor_bytes;        ///< The least that a step must move for each element.
  double h100_target_ms;  ///< 0 where there is none.
};

constexpr const char* gpt = "layers: 24, hidden: 2048, heads: 16, vocab: 50304, seq: 2048";
constexpr const char* encoder = "layers: 24, hidden: 1024, heads: 16, vocab: 30528, seq: 512";
constexpr const char* small_encoder = "layers: 2, hidden: 1024, heads: 16, vocab: 30528, seq: 512";
constexpr const char* best_adam =
    "kind: adam, grad_sync_dtype: bf16, param_sync_dtype: bf16, contiguous_grad_buffer: true, contiguous_param_buffer: "
    "true";
constexpr const char* best_lamb =
    "kind: lamb, dwu_num_blocks: 1, dwu_num_chunks: 1, full_ar: true, clip_after_ar: false, fused_norm: true, "
    "fuse_scale: true, set_param_views_to_flat_buffer: true";

constexpr std::array<StepCase, 6> gpu_cases{{{"Adam, gpt-1.3b, best", gpt, "bf16", best_adam, 30, 13.8},
                                             {"Adam, gpt-1.3b, default", gpt, "bf16", "kind: adam", 30, 0},
                                             {"LAMB, gpt-1.3b, best", gpt, "fp16", best_lamb, 44, 20.5},
                                             {"LAMB, gpt-1.3b, default", gpt, "fp16", "kind: lamb", 44, 0},
                                             {"LAMB, encoder-335m, best", encoder, "fp16", best_lamb, 44, 5.3},
                                             {"LAMB, encoder-335m, default", encoder, "fp16", "kind: lamb", 44, 0}}};
constexpr std::array<StepCase, 4> cpu_cases{
    {{"Adam, encoder-57m, best", small_encoder, "bf16", best_adam, 30, 0},
     {"Adam, encoder-57m, default", small_encoder, "bf16", "kind: adam", 30, 0},
     {"LAMB, encoder-57m, best", small_encoder, "fp16", best_lamb, 44, 0},
     {"LAMB, encoder-57m, default", small_encoder, "fp16", "kind: lamb", 44, 0}}};

/// From ready gradients to updated weights, clipping included.
double step_seconds(const LocalJob& local, Network& network, Device& device) {
  Rank rank(local.plan, network, device);
  Runner runner(rank);
  Gradients gradients(rank, local.job.training.model_type(), 0);
  load_seeded_weights(rank, 0);
  Stopwatch stopwatch(device);
  const double seconds = median_of([&] {
    while (runner.run_to_mark()->kind == Mark::Kind::weight_use) runner.pass_mark();
    for (int tensor = 0; tensor < std::ssize(rank.tensors); ++tensor)
      gradients.write({Mark::Kind::final_gradient, tensor}, 0);
    const double taken = stopwatch.seconds_of([&] {
      while (runner.run_to_mark() != nullptr) runner.pass_mark();
      runner.join_streams();
    });
    runner.begin_next_step();
    return taken;
  });
  if (rank.read_counters().updates != warm_up_runs + timed_runs) throw MachineError("a timed step was skipped");
  return seconds;
}

void measure_step(const StepCase& step, Backend backend, Network& network, double copy_rate) {
  const std::string text = fmt::format(
      "{{model: {{{}}}, training: {{precision: {}}}, optimizer: {{{}, max_grad_norm: 1, weight_decay: 0.01}}}}",
      step.model, step.precision, step.optimizer);
  const LocalJob local = plan_locally(draft_of_job_file(parse_yaml(text, step.name), step.name), 1, 1);
  const auto device = open_device(backend, network);
  if (RankMemory(local.plan, 0, {}).bytes() > device->info().available_bytes)
    return fmt::print("{:<30}  does not fit\n", step.name);
  const double measured_ms = 1e3 * step_seconds(local, network, *device);
  const double floor_ms = 1e3 * step.floor_bytes * static_cast<double>(parameter_count(local.job)) / copy_rate;
  const double target_ms = step.h100_target_ms * h100_copy_bytes_per_second / copy_rate;
  fmt::print("{:<30}{:>12.2f}{:>10.2f}{}\n", step.name, measured_ms, floor_ms,
             target_ms > 0 ? fmt::format("{:>11.2f}  {}", target_ms, measured_ms <= target_ms ? "met" : "missed") : "");
}

}  // namespace
}  // namespace stepcast::executor

int main(int argc, char** argv) try {
  using namespace stepcast::executor;
  const std::string_view asked = argc > 1 ? argv[1] : why_no_cuda() ? "cpu" : "cuda";
  if (asked != "cpu" && asked != "cuda") throw stepcast::InputError("usage: bench-executor [cpu|cuda]");
  const Backend backend = asked == "cpu" ? Backend::cpu : Backend::cuda;
  const auto network = make_lone_network();
  const double copy_rate = KernelBench(backend, *network).run();
  fmt::print("\n{:<30}{:>12}{:>10}{:>11}\n", "Step", "Measured ms", "Floor ms", "Target ms");
  for (const StepCase& step : backend == Backend::cuda ? std::span<const StepCase>(gpu_cases) : cpu_cases) {
    measure_step(step, backend, *network, copy_rate);
  }
  fmt::print("\nFloors and targets are at this run's copy rate. Each figure is the median of {} runs.\n", timed_runs);
} catch (const std::exception& error) {
  fmt::print(stderr, "error: {}\n", error.what());
  return 3;
}
