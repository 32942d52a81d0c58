// Times the exact selection of 0.1% of normal values, from the values in device memory to the list of entries, and
// checks the list against a selection on the host.
//
//   bench-selection [cpu|cuda]

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <string_view>

#include "executor/network/thread_network.hpp"
#include "executor/run/backend.hpp"
#include "kernels/sparse/selection.hpp"

namespace {

using namespace stepcast;
using namespace executor;
namespace sparse = kernels::sparse;

struct Size {
  int exponent;
  double torch_seconds;   ///< PyTorch 2.11's `topk` of the magnitudes on an H100.
  double target_seconds;  ///< On an H100; 0 where there is none.
};

constexpr Size sizes[] = {{24, 436e-6, 0}, {27, 3124e-6, 780e-6}};
constexpr int warm_up_runs = 2;

template <class T>
T* allocate(Device& device, std::int64_t count) {
  return static_cast<T*>(device.allocate(count * std::int64_t{sizeof(T)}, false));
}

std::vector<float> normal_values(int elements) {
  std::mt19937 random(elements);
  std::normal_distribution<float> normal;
  std::vector<float> values(elements);
  std::ranges::generate(values, [&] { return normal(random); });
  return values;
}

double median_seconds(Device& device, const std::vector<sparse::Launch>& launches, int runs) {
  const Event start = device.add_event(true);
  const Event end = device.add_event(true);
  std::vector<double> times;
  for (int run = -warm_up_runs; run < runs; ++run) {
    device.record(start, Stream::main);
    for (const sparse::Launch& launch : launches) device.launch(launch, Stream::main);
    device.record(end, Stream::main);
    device.finish_all();
    if (run >= 0) times.push_back(device.seconds_between(start, end));
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

/// Whether the list is in order, has the values' own entries, and leaves out none that is larger.
bool is_top(const std::vector<sparse::Entry>& list, const std::vector<float>& values) {
  float least = INFINITY;
  std::int64_t previous = -1;
  for (const auto& [index, value] : list) {
    if (index <= previous || index >= values.size() || values[index] != value) return false;
    previous = index;
    least = std::min(least, std::abs(value));
  }
  const auto above = [least](float value) { return std::abs(value) > least; };
  return std::ranges::count_if(values, above) == std::ranges::count_if(list, above, &sparse::Entry::value);
}

/// Returns whether the list is right and, on an H100, in time.
bool measure(Device& device, const Size& size, int runs) {
  const int elements = 1 << size.exponent;
  const int k = elements / 1000;
  const std::vector<float> values = normal_values(elements);
  auto* on_device = allocate<float>(device, elements);
  device.upload(on_device, std::as_bytes(std::span(values)));
  const sparse::Scratch scratch{
      allocate<sparse::Workspace>(device, 1), allocate<std::uint16_t>(device, elements / sparse::chunk_elements),
      allocate<std::uint64_t>(device, elements / sparse::tile_elements), allocate<int>(device, 1)};
  auto* entries = allocate<sparse::Entry>(device, k);
  const double seconds = median_seconds(
      device, sparse::Selection(scratch, on_device, elements).cut_at_kth(k).list({entries, k, true}), runs);
  const double one_read = median_seconds(
      device, {sparse::Survey{.window = {scratch.work, elements}, .input = on_device, .sums_moments = true}}, runs);

  std::vector<sparse::Entry> list(k);
  device.download(std::as_writable_bytes(std::span(list)), entries);
  const bool right = is_top(list, values);
  const bool has_target = size.target_seconds > 0 && device.info().name.find("H100") != std::string::npos;
  const bool in_time = !has_target || seconds <= size.target_seconds;
  fmt::print("2^{} values, k = {}: {:.3f} ms, {}; reading them once {:.3f} ms; PyTorch's topk on an H100 {:.3f} ms\n",
             size.exponent, k, 1e3 * seconds, right ? "correct" : "WRONG", 1e3 * one_read, 1e3 * size.torch_seconds);
  if (has_target)
    fmt::print("  the target of {:.2f} ms is {}\n", 1e3 * size.target_seconds, in_time ? "met" : "MISSED");
  return right && in_time;
}

}  // namespace

int main(int count, char** arguments) {
  const std::string_view asked = count > 1 ? arguments[1] : why_no_cuda() ? "cpu" : "cuda";
  if (count > 2 || (asked != "cpu" && asked != "cuda")) {
    fmt::print(stderr, "usage: bench-selection [cpu|cuda]\n");
    return 2;
  }
  try {
    const std::unique_ptr<Network> network = make_lone_network();
    const std::unique_ptr<Device> device = open_device(asked == "cpu" ? Backend::cpu : Backend::cuda, *network);
    fmt::print("Exact selection on {}\n", device->info().name);
    bool passed = true;
    for (const Size& size : sizes) passed &= measure(*device, size, asked == "cpu" ? 5 : 51);
    return passed ? 0 : 1;
  } catch (const std::exception& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return 3;
  }
}
