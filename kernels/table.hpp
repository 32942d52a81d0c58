#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/number.hpp"
#include "kernels/state.hpp"

namespace stepcast::kernels {

// One launch covers a table of *segments*, each a run of elements that is contiguous in every array that the kernel
// touches. Segments are cut into *tiles*, each the work of one thread block or of one turn of a CPU thread.

/// How a segment's arrays are stored. Those that a kernel does not use stay fp32.
struct Formats {
  Type input = Type::fp32;
  Type output = Type::fp32;
  Type master = Type::fp32;
  Type moments = Type::fp32;
  bool adds = false;    ///< The output's earlier value is added.
  bool scaled = false;  ///< Master and moments are stored divided by their scales.
};

/// Formats as one integer, which can be a template's argument.
using FormatCode = std::uint32_t;
inline constexpr FormatCode mixed_formats = 0;

STEPCAST_INLINE constexpr FormatCode code_of(Formats formats) {
  return FormatCode(formats.input) | FormatCode(formats.output) << 4 | FormatCode(formats.master) << 8 |
         FormatCode(formats.moments) << 12 | FormatCode(formats.adds) << 16 | FormatCode(formats.scaled) << 17 |
         1U << 18;
}

STEPCAST_INLINE constexpr Formats formats_of(FormatCode code) {
  return {Type(code & 15),       Type(code >> 4 & 15),  Type(code >> 8 & 15),
          Type(code >> 12 & 15), (code >> 16 & 1) != 0, (code >> 17 & 1) != 0};
}

struct Segment {
  const void* input = nullptr;  ///< Null reads as zeros.
  void* output = nullptr;
  void* master = nullptr;
  void* exp_avg = nullptr;
  void* exp_avg_sq = nullptr;
  std::int64_t elements = 0;
  std::int64_t position = 0;  ///< Of the first element within its tensor.
  const Group* group = nullptr;
  const TensorState* tensor = nullptr;  ///< Optional.
  float weight_decay = 0;
  float norm_weight = 1;  ///< Multiplies the segment's squares.
  int slot = 0;           ///< Whose sum it adds to and whose norms or FP8 scale it reads. Ascending in a table.
  int scale_slot = 0;     ///< Whose three state scales it reads.
  Formats formats;
  Type model = Type::fp32;        ///< Of the model's copy of the weight.
  bool follows_gradient = false;  ///< The input is the tensor's present gradient, from `position` on.
  // `tile` sets these.
  bool aligned = false;  ///< Every array allows wide accesses.
  int first_tile = 0;
};

template <class Void>
STEPCAST_INLINE Void* advanced(Void* array, Type type, std::int64_t elements) {
  // NOLINTNEXTLINE(bugprone-casting-through-void): the cast keeps the array's constness.
  return array == nullptr ? nullptr : (Void*)((const char*)array + elements * bytes_of(type));
}

/// The `elements` of a segment from its element `first` on.
STEPCAST_INLINE Segment part_of(Segment segment, std::int64_t first, std::int64_t elements) {
  segment.input = advanced(segment.input, segment.formats.input, first);
  segment.output = advanced(segment.output, segment.formats.output, first);
  segment.master = advanced(segment.master, segment.formats.master, first);
  segment.exp_avg = advanced(segment.exp_avg, segment.formats.moments, first);
  segment.exp_avg_sq = advanced(segment.exp_avg_sq, segment.formats.moments, first);
  segment.position += first;
  segment.elements = elements;
  return segment;
}

/// A kernel's work, in the memory of the device that runs it.
struct Table {
  const Segment* segments = nullptr;
  const int* segment_of_tile = nullptr;
  int tile_count = 0;
  int tile_elements = 0;
  FormatCode formats = mixed_formats;  ///< Those of every segment, where they agree.
  float* partials = nullptr;           ///< If not null, receives each tile's totals, for a Combine.
  const Control* gate = nullptr;       ///< If not null, the kernel does nothing after a skipped step.
};

/// A table's content, on the host.
struct Tiling {
  std::vector<Segment> segments;
  std::vector<int> segment_of_tile;
  int tile_elements = 0;
  FormatCode formats = mixed_formats;

  int tile_count() const { return static_cast<int>(segment_of_tile.size()); }
  /// The table over copies of the two vectors.
  Table table_at(const Segment* segment_copy, const int* segment_of_tile_copy) const {
    return {segment_copy, segment_of_tile_copy, tile_count(), tile_elements, formats};
  }
  /// For each of `slot_count` slots from `first_slot`, its first tile; then the end of the last.
  std::vector<int> slot_starts(int first_slot, int slot_count, int Segment::* slot = &Segment::slot) const;
};

/// Drops empty segments, splits off the few elements that keep a segment from being aligned, and cuts tiles. The
/// result depends on no property of the device, and so neither does the order of any sum.
Tiling tile(std::span<const Segment> segments);

}  // namespace stepcast::kernels
