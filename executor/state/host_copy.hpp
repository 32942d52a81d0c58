#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "executor/step/rank_memory.hpp"

namespace stepcast::executor {

/// Moves fp32 values between the host and device arrays of any type, after the main stream's work.
class HostCopy {
 public:
  /// No more of a tensor than this is on the host at once.
  static constexpr std::int64_t piece_elements = 1 << 20;

  explicit HostCopy(Device& device) : device_(device) {}

  /// Calls `visit(first, values)` for each piece of so many elements. The values are its to use.
  template <class Visit>
  void for_pieces(std::int64_t elements, const Visit& visit) {
    for (std::int64_t first = 0; first < elements; first += piece_elements) {
      values_.resize(std::min(piece_elements, elements - first));
      visit(first, std::span(values_));
    }
  }

  void write(Array to, std::span<const float> values, float factor = 1);
  void read(Array from, std::span<float> values, float factor = 1);
  /// Values that are kept as a bf16 and a remainder. Where `high` is null, only the remainders are written.
  void write_halves(void* high, void* low, std::span<const float> values);
  void read_halves(const void* high, const void* low, std::span<float> values);
  /// Multiplies by `factor`, and rounds as a store in `type` would.
  void round(std::span<float> values, kernels::Type type, float factor = 1);

 private:
  std::span<std::byte> encode(std::span<const float> values, kernels::Type type, float factor);

  Device& device_;
  std::vector<float> values_;
  std::vector<std::byte> stored_;
  std::vector<std::uint16_t> halves_;
};

}  // namespace stepcast::executor
