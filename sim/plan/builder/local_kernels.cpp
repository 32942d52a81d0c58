#include <algorithm>
#include <array>

#include "sim/base/units.hpp"
#include "sim/plan/builder/builder.hpp"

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

const Partition& LocalKernels::partition_at(int index) const { return builder.program().partitions[index]; }

std::vector<Fragment> LocalKernels::own_fragments(int partition) const {
  const ShardLayout& layout = partition_at(partition).layout;
  return layout.fragments(layout.whole(), 0);
}

std::int64_t LocalKernels::unpacked_bytes(const Unpack& action) const {
  return partition_at(action.partition).layout.used_elements(action.extent) *
         (builder.width_of(action.from.buffer) + bytes_of(builder.job().training.model_type()));
}

std::int64_t LocalKernels::adam_bytes(const Partition& partition, bool finds_scales) const {
  const std::int64_t weight = builder.width_of(partition.outgoing.buffer);
  const std::int64_t rest = builder.width_of(partition.reduced.buffer) + 4 * builder.width_of(partition.exp_avg);
  switch (partition.master_format) {
    case MasterFormat::absent: return rest + 2 * weight;
    case MasterFormat::remainders: return rest + 2 * weight + 2 * builder.width_of(partition.master);
    case MasterFormat::scaled:
      if (!finds_scales) break;
      return rest + weight + 5 * builder.width_of(partition.master) + builder.width_of(partition.reduced.buffer);
    case MasterFormat::plain: break;
  }
  return rest + weight + 2 * builder.width_of(partition.master);
}

std::int64_t LocalKernels::sgd_bytes(const Partition& partition) const {
  const std::int64_t narrowed = partition.master == no_buffer ? 0 : builder.width_of(partition.outgoing.buffer);
  return 12 + narrowed + (partition.exp_avg == no_buffer ? 0 : 8);
}

void LocalKernels::flatten(const Label& label, const Flatten& action, std::int64_t bytes) {
  builder.kernel(label, MemoryPass{bytes}, action);
}

void LocalKernels::unpack(const Label& label, const Unpack& action) {
  builder.kernel(label, MemoryPass{unpacked_bytes(action)}, action);
}

void LocalKernels::sum_squares(const Label& label, const ShardSquares& action) {
  const std::int64_t width = builder.width_of(partition_at(action.partition).reduced.buffer);
  builder.kernel(label, MemoryPass{total_elements(own_fragments(action.partition)) * width}, action);
}

void LocalKernels::adam(const Label& label, const AdamUpdate& action) {
  const Partition& partition = partition_at(action.partition);
  // bf16 has fp32's range, so only fp16 needs new scales.
  const std::int64_t bytes = adam_bytes(partition, builder.type_of(partition.exp_avg) == DType::fp16);
  builder.kernel(label, MemoryPass{total_elements(partition.layout.fragments(action.extent, 0)) * bytes}, action);
}

void LocalKernels::sgd(const SgdUpdate& action) {
  const std::int64_t elements = total_elements(own_fragments(action.partition));
  builder.kernel({"SGD"}, MemoryPass{elements * sgd_bytes(partition_at(action.partition))}, action);
}

void TorchKernels::sum_squares(const Label& label, const ShardSquares& action) {
  const std::int64_t width = builder.width_of(partition_at(action.partition).reduced.buffer);
  builder.kernel(label, over_fragments(own_fragments(action.partition), 1).pass(width, norm_extra_launches), action);
}

void TorchKernels::adam(const Label& label, const AdamUpdate& action) {
  const Partition& partition = partition_at(action.partition);
  const std::vector<Fragment> own = partition.layout.fragments(action.extent, 0);
  const std::int64_t elements = total_elements(own);
  const int count = std::max(1, static_cast<int>(own.size()));
  const Job& job = builder.job();
  builder.upstream_host_work(HostTask::visit_tensor, count);
  if (const std::int64_t width = builder.width_of(partition.reduced.buffer); width < 4) {
    builder.upstream_buffer({.name = "fp32 gradients",
                             .item = MemoryItem::gradients,
                             .elements = elements,
                             .lifetime = Lifetime::from_backward});
    builder.upstream_kernel({"widen gradients"}, MemoryPass{elements * (width + 4), count});
  }
  if (job.training.precision == Precision::fp16) builder.upstream_kernel({"unscale"}, over_fragments(own, 1).pass(8));
  if (job.optimizer.hyper.max_grad_norm > 0) builder.upstream_kernel({"clip"}, over_fragments(own, 2).pass(8));
  builder.kernel(label, over_fragments(own, 4).pass(28), action);
  if (partition.master_format != MasterFormat::absent) {
    builder.upstream_kernel({"narrow weights"},
                            over_fragments(own, 2).pass(4 + builder.width_of(partition.outgoing.buffer)));
  }
}

void TorchKernels::sgd(const SgdUpdate& action) {
  const std::vector<Fragment> tensors = own_fragments(action.partition);
  builder.upstream_host_work(HostTask::visit_tensor, static_cast<int>(tensors.size()));
  builder.kernel({"SGD"}, over_fragments(tensors, 3).pass(sgd_bytes(partition_at(action.partition))), action);
}

}  // namespace stepcast
