#include "sim/optimizers/sparse/sparse.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "sim/base/errors.hpp"
#include "sim/base/units.hpp"
#include "sim/plan/builder/buckets.hpp"
#include "sim/plan/builder/storage.hpp"

namespace stepcast {
namespace {

/// An index has 31 bits, and the kernels round a group up to whole tiles.
constexpr std::int64_t most_group_elements = (std::int64_t{1} << 31) - sparse_tile_elements;
/// Entries that all ranks together may always send, 32 MiB, so that no small group meets a capacity.
constexpr std::int64_t free_entries = std::int64_t{1} << 22;
/// A threshold may always select so many times k.
constexpr std::int64_t least_headroom = 4;

ShardLayout merge_tensors(const ProgramBuilder& builder, Buckets& buckets, std::vector<SparseGroup>& groups) {
  std::vector<int> order = trained_tensors(builder);
  sort_by_registration(builder, order);
  std::ranges::reverse(order);
  ShardLayout layout;
  std::int64_t merged = 0;
  for (const int tensor : order) {
    const std::int64_t begin = layout.flat_elements();
    const std::int64_t elements = builder.tensors()[tensor].elements;
    layout.placements.push_back({tensor, {begin + merged, begin + merged + elements}});
    buckets.holding[tensor] = buckets.awaiting[tensor] = {buckets.size(), buckets.size() + 1};
    merged += elements;
    if (merged > most_group_elements) {
      throw InputError(fmt::format(
          "the group that holds {} has {} elements, but 4-byte indices reach only {}; lower optimizer.merge_elements, "
          "or split that tensor",
          builder.tensors()[tensor].name, format_count(merged), format_count(most_group_elements)));
    }
    if (merged < builder.job().optimizer.as<SparseOptions>().merge_elements && tensor != order.back()) continue;
    groups.push_back({begin, merged});
    layout.pieces.push_back({begin, begin + round_up(merged, sparse_group_alignment)});
    buckets.list.push_back({0, layout.pieces.back()});
    merged = 0;
  }
  return layout;
}

void add_partition(ProgramBuilder& builder, ShardLayout flat, SparseLayout& layout) {
  const DType type = builder.job().training.model_type();
  Partition partition{.layout = std::move(flat)};
  const auto allocate = [&](std::string_view name, MemoryItem item, DType element) {
    return allocate_view(builder, partition.layout, Order::flat, {name, item, element});
  };
  const View gradients = allocate("flat gradients", MemoryItem::gradients, type);
  partition.reduced = allocate("reduced gradients", MemoryItem::gradients, DType::fp32);
  partition.outgoing = allocate("flat weights", MemoryItem::weights, type);
  alias_gradients(builder, partition.layout, gradients);
  alias_weights(builder, partition.layout, partition.outgoing);
  partition.master_format = type == DType::fp32 ? MasterFormat::absent : MasterFormat::plain;
  if (layout.options.update == SparseUpdate::adam) {
    allocate_state(builder, partition, DType::fp32);
  } else {
    const auto state = [&](std::string_view name) {
      return allocate(name, MemoryItem::optimizer_state, DType::fp32).buffer;
    };
    if (type != DType::fp32) partition.master = state("master weights");
    if (layout.options.momentum > 0) partition.exp_avg = state("velocities");
  }
  layout.gradients = span_of(gradients, partition.layout.whole());
  layout.output = span_of(partition.reduced, partition.layout.whole());
  builder.program().partitions.push_back(std::move(partition));
}

SparseCapacities capacities_for(const SparseLayout& layout, std::int64_t elements) {
  const SchemeTraits& scheme = layout.scheme();
  double density = layout.options.density;
  for (const double earlier : layout.options.density_schedule) density = std::max(density, earlier);
  const std::int64_t k = top_count(elements, density);
  // At least one equal region. Past so many entries a rank, a dense all-reduce would send less.
  const std::int64_t room = std::min(elements, std::max(elements, free_entries) / layout.ranks + layout.ranks);
  const std::int64_t selected =
      scheme.selector == SparseSelector::largest ? k : std::min(elements, std::max(least_headroom * k, room));
  if (scheme.pattern == SparsePattern::tree) return {.selected = k, .received = k, .survivors = 2 * k};
  if (scheme.pattern == SparsePattern::gather) {
    return {.selected = selected, .received = layout.ranks * selected, .survivors = scheme.trims ? k : 0};
  }
  const std::int64_t pair = std::min(selected, room);
  const std::int64_t sums = std::min({elements, (scheme.trims ? 2 : 1) * room, layout.ranks * pair});
  return {selected, pair, layout.ranks * pair, scheme.trims ? std::max(k, sums) : sums};
}

void allocate_persistent(ProgramBuilder& builder, SparseLayout& layout) {
  const auto groups = std::ssize(layout.groups);
  layout.residuals = builder.scalars("residuals", 2 * layout.output.elements);
  layout.records = builder.scalars("selection records", groups * sparse_record_words, DType::int32);
  if (!layout.scheme().keeps_threshold()) return;
  const std::int64_t bounds = layout.scheme().pattern == SparsePattern::regions ? layout.ranks + 1 : 0;
  layout.state =
      builder.scalars("thresholds and regions", 2 * groups * (sparse_threshold_words + bounds), DType::int32);
}

void allocate_scratch(ProgramBuilder& builder, SparseLayout& layout) {
  const auto scratch = [&](std::string_view name, std::int64_t elements, DType type = DType::int32) {
    return elements == 0 ? Range() : builder.allocate({name, MemoryItem::sync_buffers, type, elements});
  };
  const SchemeTraits& scheme = layout.scheme();
  const std::int64_t ranks = layout.ranks;
  const std::int64_t largest = std::ranges::max(layout.groups, {}, &SparseGroup::elements).elements;
  const SparseCapacities room = layout.capacities = capacities_for(layout, largest);
  const bool tree = scheme.pattern == SparsePattern::tree;
  // The tree selects among the sums of two lists, and `survivors` holds their indices and their values.
  const std::int64_t scanned = round_up(std::max(largest, tree ? room.survivors : 0), sparse_tile_elements);
  if (scanned > most_group_elements) {
    throw InputError(
        "gtopk's lists are too long for 4-byte indices; lower optimizer.density or optimizer.merge_elements");
  }
  layout.workspace = scratch("selection workspace", sparse_workspace_words);
  layout.peaks = scratch("chunk peaks", scanned / sparse_chunk_elements, DType::int16);
  layout.tile_counts = scratch("tile counts", scanned / sparse_tile_elements, DType::int64);
  layout.selected = scratch("selected entries", entry_words * room.selected * (tree ? layout.tree_rounds() + 1 : 1));
  layout.received = scratch("received entries", entry_words * room.received);
  layout.survivors = scratch("surviving entries", entry_words * round_up(room.survivors, sparse_group_alignment));
  layout.own_count = scratch("own count", 1);
  if (layout.options.diagnostics) layout.reference = scratch("dense reference", scanned, DType::fp32);
  if (!scheme.has_runtime_counts()) return;

  layout.counts = scratch("counts", ranks);
  layout.lists = scratch("list bounds", 2 * ranks, DType::int64);
  layout.gather_parts = scratch("gather sizes", 4 * ranks, DType::int64);
  if (scheme.pattern != SparsePattern::regions) return;
  layout.sent_counts = scratch("sent counts", ranks);
  layout.scatter_parts = scratch("scatter sizes", 4 * ranks, DType::int64);
  if (scheme.selector == SparseSelector::largest) layout.dense_parts = scratch("region sizes", 4 * ranks, DType::int64);
  if (scheme.selector != SparseSelector::adapted) return;
  layout.proposals = scratch("proposed regions", ranks, DType::int64);
  if (!layout.options.balance) return;
  layout.balanced = scratch("balanced entries", entry_words * room.pair);
  layout.balance_parts = scratch("balance sizes", 4 * ranks, DType::int64);
}

}  // namespace

SparseLayout lay_out_sparse(ProgramBuilder& builder, Buckets& buckets) {
  SparseLayout layout{.options = builder.job().optimizer.as<SparseOptions>(),
                      .ranks = builder.workload().replicas.size};
  add_partition(builder, merge_tensors(builder, buckets, layout.groups), layout);
  store_remaining_tensors(builder);
  if (layout.scheme().selector == SparseSelector::none) return layout;
  allocate_persistent(builder, layout);
  allocate_scratch(builder, layout);
  return layout;
}

}  // namespace stepcast
