#include "sim/plan/builder/update.hpp"

namespace stepcast {
namespace {

int copies_of(const ProgramBuilder& builder, const Partition& partition) {
  const ShardLayout& layout = partition.layout;
  const bool expert = builder.job().parallel.ep > 1 && builder.tensors()[layout.placements.front().tensor].expert;
  return (expert ? builder.workload().expert_replicas : builder.workload().replicas).size / layout.owners.size;
}

}  // namespace

Range sum_gradient_squares(ProgramBuilder& builder, StreamId stream, const std::optional<ProcessGroup>& shard_group) {
  const auto& partitions = builder.program().partitions;
  const bool over_world = builder.model_parallel() || !shard_group;
  const auto count = std::ssize(partitions);
  const Range parts = builder.scalars("gradient squares", count + 1);
  const Range total = parts.part(count, 1);
  for (int index = 0; index < count; ++index) {
    const float weight = over_world ? 1.0F / static_cast<float>(copies_of(builder, partitions[index])) : 1.0F;
    const Range part = index == 0 ? total : parts.part(index, 1);
    builder.kernels().sum_squares({"gradient norm", stream}, {index, weight, part});
    if (index > 0) builder.kernel({"add norms", stream}, MemoryPass{12}, Copy{part, total, true});
  }
  const ProcessGroup group = over_world ? builder.world() : *shard_group;
  if (group.shape.size > 1) {
    builder.wait(stream, builder.launch(group, stream, {"gradient norm"}, group.all_reduce(total)));
  }
  return total;
}

Range allocate_update_control(ProgramBuilder& builder) {
  return builder.scalars("update control", update_control_elements);
}

void begin_update(ProgramBuilder& builder, const BeginUpdate& decision, int upstream_launches) {
  const MemoryPass work{4 * update_control_elements, builder.launches(upstream_launches)};
  builder.kernel({"clip and overflow"}, work, decision);
}

void reduce_fp8_amaxes(ProgramBuilder& builder, const Partition& partition, const ProcessGroup& owners) {
  if (partition.fp8_amaxes == no_buffer || owners.shape.size == 1) return;
  const Range amaxes{partition.fp8_amaxes, 0, std::ssize(partition.layout.placements)};
  builder.wait(main_stream,
               builder.launch(owners, main_stream, {"FP8 amaxes"}, owners.all_reduce(amaxes, Reduction::max)));
}

}  // namespace stepcast
