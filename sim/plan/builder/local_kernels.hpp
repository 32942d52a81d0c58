#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "sim/plan/operation.hpp"

namespace stepcast {

class ProgramBuilder;

/// What an operation is called and where it runs.
struct Label {
  std::string_view name;
  StreamId stream = main_stream;
  int index = -1;
  Purpose purpose = Purpose::optimizer;
};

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

/// Issues the kernels between a schedule's collectives. These are ours: one pass for each action. A subclass describes
/// an upstream library's, and `ProgramBuilder::choose_kernels` picks by the software profile. Kernels are priced for
/// a shard group's first rank, whose shards hold the least padding.
class LocalKernels {
 public:
  explicit LocalKernels(ProgramBuilder& program_builder) : builder(program_builder) {}
  virtual ~LocalKernels() = default;

  /// `bytes` is what one pass moves.
  virtual void flatten(const Label& label, const Flatten& action, std::int64_t bytes);
  virtual void unpack(const Label& label, const Unpack& action);
  virtual void sum_squares(const Label& label, const ShardSquares& action);
  virtual void adam(const Label& label, const AdamUpdate& action);
  virtual void sgd(const SgdUpdate& action);

 protected:
  const Partition& partition_at(int index) const;
  std::vector<Fragment> own_fragments(int partition) const;
  std::int64_t unpacked_bytes(const Unpack& action) const;
  // What a fused update moves for each element. With `finds_scales`, a scaled state takes a first pass to find them.
  std::int64_t adam_bytes(const Partition& partition, bool finds_scales) const;
  std::int64_t sgd_bytes(const Partition& partition) const;

  ProgramBuilder& builder;
};

/// PyTorch's and Megatron's. Their mixed-precision Adam has separate passes to widen, unscale and clip the gradients
/// and to narrow the weights, around a fused fp32 update.
class TorchKernels : public LocalKernels {
 public:
  using LocalKernels::LocalKernels;

  void sum_squares(const Label& label, const ShardSquares& action) override;
  void adam(const Label& label, const AdamUpdate& action) override;
  void sgd(const SgdUpdate& action) override;
};

/// A zero-fill before a multi-tensor norm, and the final sum after.
inline constexpr int norm_extra_launches = 2;

}  // namespace stepcast
