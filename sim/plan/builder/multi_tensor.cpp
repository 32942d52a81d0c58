#include "sim/plan/builder/multi_tensor.hpp"

#include <algorithm>
#include <array>

#include "sim/base/units.hpp"

namespace stepcast {
namespace {

// The limits of Apex's multi_tensor_apply, which passes a launch's pointers as kernel arguments.
constexpr std::int64_t block_elements = 65'536;
constexpr std::int64_t block_limit = 320;
constexpr std::array tensor_limits{110, 64, 48, 36, 30, 24};

}  // namespace

MultiTensorLaunches::MultiTensorLaunches(int depth) : tensor_limit_(tensor_limits.at(depth - 1)) {}

void MultiTensorLaunches::add(std::int64_t elements) {
  elements_ += elements;
  blocks_ += ceil_div(elements, block_elements);
  ++tensors_;
  if (blocks_ >= block_limit) {
    closed_ += static_cast<int>(blocks_ / block_limit);
    blocks_ %= block_limit;
    tensors_ = blocks_ > 0 ? 1 : 0;
  } else if (tensors_ == tensor_limit_) {
    ++closed_;
    blocks_ = tensors_ = 0;
  }
}

MemoryPass MultiTensorLaunches::pass(std::int64_t bytes_per_element, int extra_launches) const {
  return {elements_ * bytes_per_element, std::max(1, launches() + extra_launches), AccessPattern::multi_tensor};
}

MultiTensorLaunches over_fragments(std::span<const Fragment> fragments, int depth) {
  MultiTensorLaunches counter(depth);
  for (const Fragment& fragment : fragments) counter.add(fragment.elements);
  return counter;
}

std::int64_t total_elements(std::span<const Fragment> fragments) {
  std::int64_t total = 0;
  for (const Fragment& fragment : fragments) total += fragment.elements;
  return total;
}

}  // namespace stepcast
