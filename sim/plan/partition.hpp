#pragma once

#include <cstdint>
#include <vector>

#include "sim/base/rank_group.hpp"
#include "sim/plan/buffer.hpp"

namespace stepcast {

// Every optimizer lays its tensors out along one line of *flat* positions and cuts that line into *pieces* (chunks
// or buckets). Each piece splits evenly into one *shard* for each owner. A rank's shards, end to end, are its
// *local* positions, and all ranks' local positions, end to end, are the *packed* positions. A *fragment* is the
// part of one tensor within one shard.

/// The flat positions from `begin` up to `end`.
struct Extent {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  std::int64_t size() const { return end - begin; }
};

struct Placement {
  int tensor = 0;  ///< Index into the stage's tensors.
  Extent extent;
};

struct Fragment {
  int placement = 0;
  int piece = 0;
  int owner = 0;
  std::int64_t tensor_offset = 0;  ///< Where it starts within its tensor.
  std::int64_t flat = 0;
  std::int64_t local = 0;
  std::int64_t elements = 0;
};

struct ShardLayout {
  GroupShape owners;                  ///< The ranks that share one copy of the state.
  std::vector<Extent> pieces;         ///< End to end from 0; each size is a multiple of the owners.
  std::vector<Placement> placements;  ///< Ascending and disjoint. What they leave out is padding.

  std::int64_t flat_elements() const { return pieces.empty() ? 0 : pieces.back().end; }
  std::int64_t local_elements() const { return flat_elements() / owners.size; }
  Extent whole() const { return {0, flat_elements()}; }
  /// The index of the piece that holds a flat position.
  int piece_at(std::int64_t flat) const;
  /// The first placement that ends after a flat position.
  int first_placement_after(std::int64_t flat) const;
  /// How many positions of `extent` belong to tensors.
  std::int64_t used_elements(Extent extent) const;
  /// The fragments of one owner within `extent`, ascending.
  std::vector<Fragment> fragments(Extent extent, int owner) const;
  /// The fragments of all owners within `extent`, ascending.
  std::vector<Fragment> fragments(Extent extent) const;
};

enum class Order { flat, local, packed };

/// A buffer seen through a layout: an element lies at its position in `order`, plus `shift`.
struct View {
  BufferId buffer = no_buffer;
  Order order = Order::flat;
  std::int64_t shift = 0;

  std::int64_t offset_of(const Fragment& fragment, const ShardLayout& layout) const;
};

/// How the master weights are kept.
enum class MasterFormat {
  plain,       ///< In `master`, in that buffer's type.
  remainders,  ///< `outgoing` is bf16, and the int16 `master` holds the low 16 bits.
  absent,      ///< `outgoing` is the only copy.
  scaled,      ///< Weights and moments are 16-bit, each divided by a scale for each fragment.
};

/// Tensors that are reduced and updated alike, with their layout and state.
struct Partition {
  ShardLayout layout;
  View reduced;   ///< Where a rank's own reduced gradients are when the norm and the update read them.
  View outgoing;  ///< Where the update writes a rank's own new weights. It persists, and starts as the weights.
  MasterFormat master_format = MasterFormat::plain;
  // These three are in local order.
  BufferId master = no_buffer;
  BufferId exp_avg = no_buffer;
  BufferId exp_avg_sq = no_buffer;
  /// `scaled` only: fp32 scales of weight and moments, three from 3·(placement + piece) for each fragment.
  BufferId state_scales = no_buffer;
  /// FP8 weights only: one fp32 for each placement.
  BufferId fp8_scales = no_buffer;
  BufferId fp8_amaxes = no_buffer;
  int chunks_per_block = 0;  ///< For display; 0 where the pieces are buckets.
};

}  // namespace stepcast
