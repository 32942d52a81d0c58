#include "sim/optimizers/fsdp/fsdp.hpp"

#include <algorithm>
#include <map>

#include "sim/base/units.hpp"
#include "sim/plan/builder/storage.hpp"

namespace stepcast {
namespace {

constexpr std::int64_t alignment = 8;  ///< Elements: 16 bytes of a 16-bit type.
/// A listed network is wrapped by size, at the default of PyTorch's size_based_auto_wrap_policy.
constexpr std::int64_t listed_unit_elements = 100'000'000;

/// Tensors in forward order by unit, the root being -1.
std::map<int, std::vector<int>> unit_members(const ProgramBuilder& builder, const std::vector<int>& sharded) {
  std::map<int, std::vector<int>> members;
  const bool listed = !builder.job().model.is_transformer();
  std::int64_t filled = 0;
  int listed_unit = 0;
  for (const int index : sharded) {
    const Tensor& tensor = builder.tensors()[index];
    members[listed ? listed_unit : tensor.layer].push_back(index);
    filled += tensor.elements;
    if (filled >= listed_unit_elements) {
      filled = 0;
      ++listed_unit;
    }
  }
  return members;
}

Extent append_piece(const ProgramBuilder& builder, ShardLayout& layout, const std::vector<int>& tensors) {
  std::int64_t end = layout.flat_elements();
  for (const int tensor : tensors) {
    const std::int64_t begin = round_up(end, alignment);
    end = begin + builder.tensors()[tensor].elements;
    layout.placements.push_back({tensor, {begin, end}});
  }
  layout.pieces.push_back({layout.flat_elements(), round_up(end, alignment * layout.owners.size)});
  return layout.pieces.back();
}

/// Points the model at each unit's gathered weights and at the one slot in which the layers' gradients form.
void place_units(ProgramBuilder& builder, FsdpLayout& fsdp, const ShardLayout& layout) {
  const DType type = builder.job().training.model_type();
  const std::int64_t root = fsdp.has_root ? fsdp.units.front().extent.size() : 0;
  std::int64_t slot = 0;
  for (const FsdpUnit& unit : fsdp.units) {
    if (unit.extent.begin >= root) slot = std::max(slot, unit.extent.size());
  }
  fsdp.largest_unit = std::max(root, slot);
  const bool all_resident = builder.job().optimizer.as<FsdpOptions>().sharding_strategy == ShardingStrategy::grad;
  const std::int64_t gathered = all_resident ? layout.flat_elements() : root + 2 * slot;
  const BufferId weights = builder.allocate({"gathered weights", MemoryItem::weights, type, gathered}).buffer;
  const BufferId gradients = builder.allocate({"unit gradients", MemoryItem::gradients, type, root + slot}).buffer;
  for (std::int64_t index = 0; FsdpUnit & unit : fsdp.units) {
    unit.resident = all_resident || unit.extent.begin < root;
    unit.weights = {weights, Order::flat, unit.resident ? 0 : root + index % 2 * slot - unit.extent.begin};
    ++index;
  }
  for (const auto& [tensor, extent] : layout.placements) {
    const FsdpUnit& unit = fsdp.units[fsdp.unit_of[tensor]];
    const View formed{gradients, Order::flat, unit.extent.begin < root ? 0 : root - unit.extent.begin};
    builder.program().storage[tensor] = {span_of(unit.weights, extent), span_of(formed, extent)};
  }
}

void add_replicated_partition(ProgramBuilder& builder, const std::vector<int>& tensors) {
  Partition partition;
  append_piece(builder, partition.layout, tensors);
  partition.reduced =
      allocate_view(builder, partition.layout, Order::flat, {"replicated gradients", MemoryItem::gradients});
  partition.outgoing = allocate_view(builder, partition.layout, Order::flat,
                                     {"replicated weights", MemoryItem::weights, builder.job().training.model_type()});
  alias_gradients(builder, partition.layout, partition.reduced);
  alias_weights(builder, partition.layout, partition.outgoing);
  allocate_state(builder, partition, DType::fp32);
  builder.program().partitions.push_back(std::move(partition));
}

}  // namespace

FsdpLayout lay_out_fsdp(ProgramBuilder& builder) {
  std::vector<int> sharded = trained_tensors(builder);
  sort_by_registration(builder, sharded);
  const auto is_split = [&](int tensor) { return builder.tensors()[tensor].norm_weight == 1; };
  const auto first_replicated = std::stable_partition(sharded.begin(), sharded.end(), is_split);
  const std::vector<int> replicated(first_replicated, sharded.end());
  sharded.erase(first_replicated, sharded.end());

  const GroupShape replicas = builder.workload().replicas;
  const bool hybrid = builder.job().optimizer.as<FsdpOptions>().sharding_strategy == ShardingStrategy::hybrid;
  Partition partition{.layout = {.owners = {hybrid ? builder.replicas_per_node() : replicas.size, replicas.stride}}};
  FsdpLayout fsdp{.unit_of = std::vector(builder.tensors().size(), -1)};
  for (const auto& [key, tensors] : unit_members(builder, sharded)) {
    fsdp.has_root |= key < 0;
    for (const int tensor : tensors) fsdp.unit_of[tensor] = static_cast<int>(fsdp.units.size());
    fsdp.units.push_back({append_piece(builder, partition.layout, tensors), static_cast<int>(tensors.size())});
  }
  place_units(builder, fsdp, partition.layout);
  partition.reduced =
      allocate_view(builder, partition.layout, Order::local, {"sharded gradients", MemoryItem::gradients});
  Buffer outgoing{"outgoing weights", MemoryItem::sync_buffers, builder.job().training.model_type()};
  // PyTorch narrows one unit's shard at a time, just before it gathers it.
  outgoing.live_elements = fsdp.largest_unit / partition.layout.owners.size;
  partition.outgoing = allocate_view(builder, partition.layout, Order::local, outgoing);
  allocate_state(builder, partition, DType::fp32);
  builder.program().partitions.push_back(std::move(partition));
  if (!replicated.empty()) {
    fsdp.replicated = 1;
    add_replicated_partition(builder, replicated);
  }
  store_remaining_tensors(builder);
  return fsdp;
}

}  // namespace stepcast
