#include <algorithm>
#include <span>

#include "sim/optimizers/adam/layout.hpp"

namespace stepcast {
namespace {

std::span<const Placement> placements_in(const ShardLayout& layout, Extent extent) {
  const auto first = layout.placements.begin() + layout.first_placement_after(extent.begin);
  return {first, std::find_if(first, layout.placements.end(),
                              [&](const Placement& next) { return next.extent.begin >= extent.end; })};
}

}  // namespace

/// Zeroes the bucket and then adds each gradient to it.
void ApexKernels::flatten(const Label& label, const Flatten& action, std::int64_t bytes) {
  const ShardLayout& layout = partition_at(action.partition).layout;
  const auto tensors = static_cast<int>(placements_in(layout, action.extent).size());
  const std::int64_t added = 2 * layout.used_elements(action.extent) * builder.width_of(action.to.buffer);
  builder.upstream_host_work(HostTask::visit_tensor, tensors);
  builder.kernel(label, MemoryPass{bytes + added, 1 + (copies_at_once_ ? 1 : tensors)}, action);
}

void ApexKernels::unpack(const Label& label, const Unpack& action) {
  // The launches for smaller tensors, such as biases and norms, take the device next to no time.
  constexpr std::int64_t least_elements = 32'768;
  const std::span<const Placement> tensors = placements_in(partition_at(action.partition).layout, action.extent);
  const auto large = static_cast<int>(std::ranges::count_if(tensors, [&](const Placement& placement) {
    return placement.extent.begin >= action.extent.begin && placement.extent.size() >= least_elements;
  }));
  MemoryPass work{unpacked_bytes(action)};
  if (large > 0) work = {work.bytes, unpacks_at_once_ ? 1 : large, AccessPattern::multi_tensor};
  builder.upstream_host_work(HostTask::visit_tensor, static_cast<int>(tensors.size()));
  builder.kernel(label, work, action);
}

void ApexKernels::adam(const Label& label, const AdamUpdate& action) {
  const Partition& partition = partition_at(action.partition);
  const std::vector<Fragment> own = partition.layout.fragments(action.extent, 0);
  builder.upstream_host_work(HostTask::visit_tensor, static_cast<int>(own.size()));
  const int depth = partition.master_format == MasterFormat::remainders ? 6 : 5;
  builder.kernel(label, over_fragments(own, depth).pass(adam_bytes(partition, true)), action);
}

}  // namespace stepcast
