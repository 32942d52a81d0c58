#include "kernels/table.hpp"

#include <algorithm>
#include <bit>
#include <optional>

namespace stepcast::kernels {
namespace {

constexpr int widest_access_bytes = 16;
constexpr int most_lanes = 8;
/// Several for each thread block that a GPU holds at once, so that the last wave is a small share.
constexpr std::int64_t wanted_tiles = 8192;
/// One 16-byte access of 16-bit elements for each of a block's 256 threads.
constexpr std::int64_t least_tile_elements = 2048;
/// Enough bytes to hide the look-up of the tile's segment. Updates move seven times as many for each element.
constexpr std::int64_t most_copy_tile_elements = 32768;
constexpr std::int64_t most_update_tile_elements = 8192;

bool is_aligned(const void* array, Type type) {
  return std::bit_cast<std::uintptr_t>(array) % std::min(widest_access_bytes, most_lanes * bytes_of(type)) == 0;
}

bool is_aligned(const Segment& segment) {
  const Formats& formats = segment.formats;
  const bool input_is_aligned = segment.follows_gradient
                                    ? segment.position * bytes_of(formats.input) % widest_access_bytes == 0
                                    : is_aligned(segment.input, formats.input);
  return input_is_aligned && is_aligned(segment.output, formats.output) && is_aligned(segment.master, formats.master) &&
         is_aligned(segment.exp_avg, formats.moments) && is_aligned(segment.exp_avg_sq, formats.moments);
}

/// How many elements come before the first at which all arrays are aligned, if they ever are.
std::optional<int> head_of(const Segment& segment) {
  for (int head = 0; head < most_lanes && head < segment.elements; ++head) {
    if (is_aligned(part_of(segment, head, 0))) return head;
  }
  return std::nullopt;
}

int tile_elements_for(std::span<const Segment> segments) {
  std::int64_t total = 0;
  for (const Segment& segment : segments) total += segment.elements;
  const bool updates = !segments.empty() && segments.front().exp_avg != nullptr;
  const std::uint64_t elements = std::clamp(total / wanted_tiles, least_tile_elements,
                                            updates ? most_update_tile_elements : most_copy_tile_elements);
  return static_cast<int>(std::bit_floor(elements));
}

void append(Tiling& tiling, Segment segment, bool aligned) {
  if (segment.elements == 0) return;
  segment.aligned = aligned;
  segment.first_tile = tiling.tile_count();
  const std::int64_t tiles = (segment.elements + tiling.tile_elements - 1) / tiling.tile_elements;
  tiling.segment_of_tile.insert(tiling.segment_of_tile.end(), tiles, static_cast<int>(tiling.segments.size()));
  const FormatCode formats = code_of(segment.formats);
  tiling.formats = tiling.segments.empty() || tiling.formats == formats ? formats : mixed_formats;
  tiling.segments.push_back(segment);
}

}  // namespace

std::vector<int> Tiling::slot_starts(int first_slot, int slot_count, int Segment::* slot) const {
  std::vector<int> starts;
  for (int index = 0; index <= slot_count; ++index) {
    const auto first = std::ranges::lower_bound(segments, first_slot + index, {}, slot);
    starts.push_back(first == segments.end() ? tile_count() : first->first_tile);
  }
  return starts;
}

Tiling tile(std::span<const Segment> segments) {
  Tiling tiling{.tile_elements = tile_elements_for(segments)};
  for (const Segment& segment : segments) {
    const std::int64_t head = head_of(segment).value_or(0);
    const Segment rest = part_of(segment, head, segment.elements - head);
    append(tiling, part_of(segment, 0, head), false);
    append(tiling, rest, is_aligned(rest));
  }
  return tiling;
}

}  // namespace stepcast::kernels
