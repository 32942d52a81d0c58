#include "executor/step/sparse_memory.hpp"

#include <cmath>

#include "sim/base/units.hpp"

namespace stepcast::executor {

namespace sparse = kernels::sparse;

static_assert(sizeof(sparse::Entry) == 4 * entry_words);
static_assert(sizeof(sparse::Workspace) <= 4 * sparse_workspace_words);
static_assert(sizeof(sparse::Record) == 4 * sparse_record_words);
static_assert(sparse::strand_elements == sparse_group_alignment);
static_assert(sparse::chunk_elements == sparse_chunk_elements);
static_assert(sparse::tile_elements == sparse_tile_elements);
static_assert(2 * gaussian_search.moves < sparse::most_rungs);

sparse::Window SparseMemory::window(bool own_region) const {
  return {at<sparse::Workspace>(layout_.workspace), static_cast<int>(round_up(elements(), sparse_group_alignment)),
          own_region};
}

sparse::Scratch SparseMemory::scratch() const {
  return {at<sparse::Workspace>(layout_.workspace), at<std::uint16_t>(layout_.peaks),
          at<std::uint64_t>(layout_.tile_counts), at<int>(layout_.own_count)};
}

sparse::Kept<float> SparseMemory::residual(int copy) const {
  return {at<float>(layout_.part_of(layout_.residuals, group_)), layout_.output.elements, rank_.counters, copy};
}

sparse::Regions SparseMemory::regions() const {
  return {state_word<int>(sparse_threshold_words, new_copy), elements(), layout_.ranks, rank_.number};
}

std::vector<GroupOutcome> read_outcomes(const Rank& rank) {
  if (!rank.program.sparse || !rank.program.sparse->records.exists()) return {};
  const SparseLayout& layout = *rank.program.sparse;
  std::vector<kernels::sparse::Record> records(layout.groups.size());
  rank.device.download(std::as_writable_bytes(std::span(records)), rank.memory.address(layout.records));
  std::vector<GroupOutcome> outcomes;
  for (const kernels::sparse::Record& record : records) {
    GroupOutcome& outcome = outcomes.emplace_back(GroupOutcome{record.local.entries, record.local.threshold});
    if (layout.scheme().trims) {
      const bool merged = layout.scheme().pattern != SparsePattern::tree || layout.ranks > 1;
      const kernels::sparse::Outcome& global = merged ? record.global : record.local;
      outcome.kept = global.entries;
      outcome.global_threshold = global.threshold;
    }
    if (record.gradient_squares > 0) outcome.distance = std::sqrt(record.distance_squares / record.gradient_squares);
  }
  return outcomes;
}

}  // namespace stepcast::executor
