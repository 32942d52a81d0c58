#include "sim/plan/sparse/layout.hpp"

#include <algorithm>
#include <array>
#include <bit>

namespace stepcast {
namespace {

using enum SparseSelector;
using enum SparsePattern;

/// In the order of SparseScheme.
constexpr std::array<SchemeTraits, 10> schemes{{
    {.name = "dense"},
    {.name = "topkA", .selector = largest, .pattern = gather, .clips = true, .sends_indices_apart = true},
    {.name = "topkA2",
     .selector = largest,
     .pattern = gather,
     .trims = true,
     .clips = true,
     .sends_indices_apart = true},
    {.name = "topkAopt", .selector = reused, .pattern = gather, .sends_indices_apart = true, .adds_on_host = true},
    {.name = "gtopk", .selector = largest, .pattern = tree, .trims = true, .clips = true},
    {.name = "topkSA", .selector = largest, .pattern = regions, .sends_indices_apart = true},
    {.name = "gaussiank", .selector = gaussian, .pattern = gather, .sends_indices_apart = true},
    {.name = "gaussiankconcat", .selector = gaussian, .pattern = gather, .adds_on_host = true},
    {.name = "gaussiankSA", .selector = exact, .pattern = regions, .adds_on_host = true},
    {.name = "oktopk", .selector = adapted, .pattern = regions, .trims = true, .sends_indices_apart = true},
}};

}  // namespace

const SchemeTraits& traits_of(SparseScheme scheme) { return schemes.at(static_cast<std::size_t>(scheme)); }

OkTopkConstants constants_of(OkTopkVariant variant) {
  switch (variant) {
    case OkTopkVariant::lstm: return {128, 32, 64, {0.75, 1.25, 1.012, 1.012}, {0.75, 1.25, 1.01, 1.008}, false};
    case OkTopkVariant::bert: return {0, 128, 64, {0.8, 1.25, 1.025, 1.025}, {0.8, 1.25, 1.036, 1.025}, true};
    case OkTopkVariant::vgg: break;
  }
  return {512, 32, 64, {2.0 / 3, 1.25, 1.012, 1.012}, {2.0 / 3, 4.0 / 3, 1.008, 1.008}, false};
}

std::int64_t top_count(std::int64_t elements, double density) {
  return std::max<std::int64_t>(1, static_cast<std::int64_t>(static_cast<double>(elements) * density));
}

int SparseLayout::tree_rounds() const { return static_cast<int>(std::bit_width(static_cast<unsigned>(ranks - 1))); }

SparseAccesses accesses_of(const SparseLayout& layout, const SparseAction& action) {
  using enum SparseTask;
  SparseAccesses found{.writes = {layout.state, layout.records, layout.workspace, layout.peaks, layout.tile_counts,
                                  layout.selected, layout.received, layout.survivors, layout.balanced, layout.own_count,
                                  layout.sent_counts, layout.counts, layout.proposals, layout.lists,
                                  layout.scatter_parts, layout.balance_parts, layout.gather_parts, layout.dense_parts,
                                  layout.reference}};
  const SparseTask task = action.task;
  if (task == select || task == copy_gradients || task == copy_corrected) {
    found.reads.push_back(layout.part_of(layout.gradients, action.group));
  }
  if (task == select || task == clear || task == copy_corrected) {
    const std::int64_t half = layout.output.elements;
    for (const std::int64_t first : {std::int64_t{0}, half}) {
      found.writes.push_back(layout.part_of(layout.residuals.part(first, half), action.group));
    }
  }
  const Range output = layout.part_of(layout.output, action.group);
  if (task == sum_region || task == sum_lists || task == trim) found.writes.push_back(output);
  if (task == clear || task == measure_distance) found.reads.push_back(output);
  return found;
}

}  // namespace stepcast
