#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "sim/plan/buffer.hpp"
#include "sim/plan/sparse/action.hpp"
#include "sim/plan/sparse/schemes.hpp"

namespace stepcast {

/// The name of the stream, and of the communicator, on which the groups are reduced one after another.
inline constexpr std::string_view sparse_stream_name = "sparse";

// Sizes that the kernels fix. An *entry* is two int32 of a buffer: an index within its group, and an fp32 value.
inline constexpr std::int64_t entry_words = 2;
inline constexpr std::int64_t sparse_group_alignment = 64;
inline constexpr std::int64_t sparse_chunk_elements = 16;
inline constexpr std::int64_t sparse_tile_elements = 16'384;
inline constexpr std::int64_t sparse_workspace_words = 8'192;
inline constexpr std::int64_t sparse_record_words = 8;
inline constexpr std::int64_t sparse_threshold_words = 2;

/// Tensors that are reduced as one vector.
struct SparseGroup {
  std::int64_t offset = 0;    ///< In the flat buffers. Zeros follow a group up to the alignment.
  std::int64_t elements = 0;  ///< Without those zeros.
};

/// How many entries each list can hold. Only a threshold can select more, and what it does stays in the residual.
struct SparseCapacities {
  std::int64_t selected = 0;
  std::int64_t pair = 0;  ///< From one rank to one region's owner.
  std::int64_t received = 0;
  std::int64_t survivors = 0;
};

/// The buffers of a sparse reduction, whose groups are the pieces of the program's only partition.
struct SparseLayout {
  SparseOptions options;
  int ranks = 1;
  std::vector<SparseGroup> groups;
  SparseCapacities capacities;
  Range gradients;
  Range output;  ///< The sum over the ranks, unscaled.

  // These two hold their content twice. A step reads the half that the count of updates, modulo 2, names and writes
  // the other, so a skipped step leaves no trace.
  Range residuals;
  Range state;  ///< For each group: the local and the global threshold, then for oktopk the regions' bounds.

  Range records;  ///< For each group, what the latest step selected.

  // Groups take turns in the rest.
  Range workspace;
  Range peaks;
  Range tile_counts;
  Range selected;  ///< For the tree, followed by the list after each round.
  Range received;
  Range survivors;
  Range balanced;
  Range own_count;
  Range sent_counts;
  Range counts;
  Range proposals;
  Range lists;  ///< Where each rank's list lies in `received`.
  // The sizes of run-time transfers.
  Range scatter_parts;
  Range balance_parts;
  Range gather_parts;
  Range dense_parts;
  Range reference;  ///< The diagnostics' dense sum.

  const SchemeTraits& scheme() const { return traits_of(options.effective_scheme()); }
  std::int64_t state_words_of_group() const { return state.elements / 2 / std::ssize(groups); }
  int tree_rounds() const;
  /// The group's part of a flat buffer, without its padding.
  Range part_of(const Range& flat, int group) const { return flat.part(groups[group].offset, groups[group].elements); }
  /// The list that a rank holds after so many rounds of the tree.
  Range tree_list(int rounds, std::int64_t k) const {
    return selected.part(rounds * entry_words * capacities.selected, entry_words * k);
  }
};

struct SparseAccesses {
  std::vector<Range> reads;
  std::vector<Range> writes;
};

/// Every stage counts as writing all that the groups take turns in.
SparseAccesses accesses_of(const SparseLayout& layout, const SparseAction& action);

}  // namespace stepcast
