#include "executor/state/host_copy.hpp"

#include "kernels/cpu/run.hpp"

namespace stepcast::executor {

std::span<std::byte> HostCopy::encode(std::span<const float> values, kernels::Type type, float factor) {
  stored_.resize(values.size() * bytes_of(type));
  kernels::cpu::convert(
      {.input = values.data(), .output = stored_.data(), .elements = std::ssize(values), .formats = {.output = type}},
      factor);
  return stored_;
}

void HostCopy::write(Array to, std::span<const float> values, float factor) {
  device_.upload(to.data, encode(values, to.type, factor));
}

void HostCopy::read(Array from, std::span<float> values, float factor) {
  stored_.resize(values.size() * bytes_of(from.type));
  device_.download(stored_, from.data);
  kernels::cpu::convert(copy_segment({stored_.data(), from.type}, {values.data()}, std::ssize(values)), factor);
}

void HostCopy::round(std::span<float> values, kernels::Type type, float factor) {
  kernels::cpu::convert(copy_segment({encode(values, type, factor).data(), type}, {values.data()}, std::ssize(values)));
}

void HostCopy::write_halves(void* high, void* low, std::span<const float> values) {
  halves_.resize(values.size());
  std::ranges::transform(values, halves_.begin(), [](float value) { return kernels::high_half(value); });
  if (high != nullptr) device_.upload(high, std::as_bytes(std::span(halves_)));
  std::ranges::transform(values, halves_.begin(), [](float value) { return kernels::low_half(value); });
  device_.upload(low, std::as_bytes(std::span(halves_)));
}

void HostCopy::read_halves(const void* high, const void* low, std::span<float> values) {
  halves_.resize(2 * values.size());
  const std::span highs = std::span(halves_).first(values.size());
  const std::span lows = std::span(halves_).last(values.size());
  device_.download(std::as_writable_bytes(highs), high);
  device_.download(std::as_writable_bytes(lows), low);
  for (std::size_t at = 0; at < values.size(); ++at) values[at] = kernels::from_halves(highs[at], lows[at]);
}

}  // namespace stepcast::executor
