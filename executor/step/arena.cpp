#include "executor/step/arena.hpp"

#include "sim/base/units.hpp"

namespace stepcast::executor {
namespace {

constexpr std::int64_t block_bytes = 256 << 10;
constexpr std::int64_t alignment_bytes = 16;

}  // namespace

void* Arena::take(std::int64_t bytes) {
  const auto allocate = [&](std::int64_t size) {
    allocated_bytes_ += size;
    return static_cast<std::byte*>(allocator_ ? allocator_(size, false) : device_.allocate(size, false));
  };
  const std::int64_t size = round_up(bytes, alignment_bytes);
  if (size > block_bytes / 4) return allocate(size);
  if (size > std::ssize(free_)) free_ = {allocate(block_bytes), block_bytes};
  void* taken = free_.data();
  free_ = free_.subspan(size);
  return taken;
}

PlacedTable Arena::place(std::span<const kernels::Segment> segments, int totals, const kernels::Control* gate) {
  PlacedTable placed{kernels::tile(segments)};
  placed.table = placed.tiling.table_at(copy_of<kernels::Segment>(placed.tiling.segments),
                                        copy_of<int>(placed.tiling.segment_of_tile));
  if (totals > 0) placed.table.partials = zeros<float>(std::int64_t{totals} * placed.table.tile_count);
  placed.table.gate = gate;
  return placed;
}

kernels::Combine Arena::combine(const PlacedTable& placed, int width, float* results, int first_slot, int slot_count,
                                int kernels::Segment::* slot) {
  return {.partials = placed.table.partials,
          .slot_starts = copy_of<int>(placed.tiling.slot_starts(first_slot, slot_count, slot)),
          .slot_count = slot_count,
          .width = width,
          .results = results + std::int64_t{first_slot} * width,
          .gate = placed.table.gate};
}

}  // namespace stepcast::executor
