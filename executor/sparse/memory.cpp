#include "executor/sparse/memory.hpp"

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

}  // namespace stepcast::executor
