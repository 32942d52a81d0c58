#pragma once

#include <cstdint>
#include <span>

#include "sim/model/work.hpp"
#include "sim/plan/partition.hpp"

namespace stepcast {

/// Counts the launches of one of Apex's multi-tensor kernels over `depth` parallel lists of tensors.
class MultiTensorLaunches {
 public:
  explicit MultiTensorLaunches(int depth);

  void add(std::int64_t elements);
  int launches() const { return closed_ + (blocks_ > 0 ? 1 : 0); }
  /// The kernel as work, with `extra_launches` of small kernels around it.
  MemoryPass pass(std::int64_t bytes_per_element, int extra_launches = 0) const;

 private:
  int tensor_limit_;
  int closed_ = 0;
  int tensors_ = 0;
  std::int64_t blocks_ = 0;
  std::int64_t elements_ = 0;
};

MultiTensorLaunches over_fragments(std::span<const Fragment> fragments, int depth);
std::int64_t total_elements(std::span<const Fragment> fragments);

}  // namespace stepcast
