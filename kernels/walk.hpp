#pragma once

#include "kernels/lanes.hpp"
#include "kernels/launch.hpp"

namespace stepcast::kernels {

// A *pass* is a kernel's arithmetic on one tile. `load<L>(index)` reads the elements from `index` on into lanes of
// type L, and `finish<L>(index, loaded, totals)` computes and stores. The two are apart so that a GPU thread can have
// several loads in flight before its first store.

inline constexpr int most_totals = 3;

struct Totals {
  float at[most_totals];
};

template <bool Maxima>
STEPCAST_INLINE float joined(float total, float other) {
  return Maxima ? (other > total ? other : total) : total + other;
}

/// One thread's share of a tile: every `threads`-th run of lanes. It takes `Depth` runs at a time.
template <class Wide, int Depth>
struct Walker {
  int thread = 0;
  int threads = 1;

  template <bool Maxima, class Pass>
  STEPCAST_INLINE Totals walk(const Pass& pass) const {
    const auto elements = static_cast<int>(pass.tile.elements);
    const int wide_end = pass.tile.aligned ? elements - elements % Wide::count : 0;
    Totals totals{};
    sweep<Wide, Maxima>(pass, 0, wide_end, totals);
    sweep<Lanes<1>, Maxima>(pass, wide_end, elements, totals);
    return totals;
  }

 private:
  template <class L, bool Maxima, class Pass>
  STEPCAST_INLINE void sweep(const Pass& pass, int begin, int end, Totals& totals) const {
    typename L::Total running[most_totals]{};
    const int stride = threads * L::count;
    int index = begin + thread * L::count;
    if constexpr (Depth > 1) {
      for (; index + (Depth - 1) * stride < end; index += Depth * stride) {
        decltype(pass.template load<L>(index)) loaded[Depth];
        STEPCAST_UNROLL
        for (int turn = 0; turn < Depth; ++turn) loaded[turn] = pass.template load<L>(index + turn * stride);
        STEPCAST_UNROLL
        for (int turn = 0; turn < Depth; ++turn) pass.template finish<L>(index + turn * stride, loaded[turn], running);
      }
    }
    STEPCAST_KEEP_LOOP
    for (; index < end; index += stride) pass.template finish<L>(index, pass.template load<L>(index), running);
    STEPCAST_UNROLL
    for (int which = 0; which < most_totals; ++which) {
      const float total = Maxima ? L::largest_of(running[which]) : L::sum_of(running[which]);
      totals.at[which] = joined<Maxima>(totals.at[which], total);
    }
  }
};

STEPCAST_INLINE bool is_closed(const Control* gate) { return gate != nullptr && gate->taken == 0; }

/// The elements of one tile. With a `Code` other than `mixed_formats`, which must be the table's, the compiler knows
/// their types.
template <FormatCode Code>
STEPCAST_INLINE Segment tile_of(const Table& table, int tile) {
  Segment segment = table.segments[table.segment_of_tile[tile]];
  if constexpr (Code != mixed_formats) segment.formats = formats_of(Code);
  if (segment.follows_gradient) {
    segment.input = advanced(segment.tensor->gradient, segment.formats.input, segment.position);
  }
  const std::int64_t first = std::int64_t{tile - segment.first_tile} * table.tile_elements;
  const std::int64_t left = segment.elements - first;
  return part_of(segment, first, left < table.tile_elements ? left : table.tile_elements);
}

}  // namespace stepcast::kernels
