#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <utility>

#include "executor/device/device.hpp"
#include "kernels/launch.hpp"

namespace stepcast::executor {

/// A table in device memory, with its content on the host.
struct PlacedTable {
  kernels::Tiling tiling;
  kernels::Table table;
};

/// Hands out zeroed device memory, aligned for any access, that outlives its users. The flag asks for memory that
/// collectives can register.
using Allocator = std::function<void*(std::int64_t bytes, bool registered)>;

/// Device memory for the kernels' tables and counters, which no plan lists.
class Arena {
 public:
  /// Without an allocator it takes the device's own memory.
  explicit Arena(Device& device, Allocator allocator = {}) : device_(device), allocator_(std::move(allocator)) {}

  template <class T>
  T* zeros(std::int64_t count) {
    return static_cast<T*>(take(count * std::int64_t{sizeof(T)}));
  }
  template <class T>
  T* copy_of(std::span<const T> items) {
    T* copy = zeros<T>(std::ssize(items));
    if (!items.empty()) device_.upload(copy, std::as_bytes(items));
    return copy;
  }

  /// With room for `totals` partial results of each tile.
  PlacedTable place(std::span<const kernels::Segment> segments, int totals = 0, const kernels::Control* gate = nullptr);
  /// Joins a table's totals for `slot_count` slots from `first_slot`. `results` is that of slot 0.
  kernels::Combine combine(const PlacedTable& placed, int width, float* results, int first_slot, int slot_count,
                           int kernels::Segment::* slot = &kernels::Segment::slot);

  std::int64_t allocated_bytes() const { return allocated_bytes_; }

 private:
  void* take(std::int64_t bytes);

  Device& device_;
  Allocator allocator_;
  std::span<std::byte> free_;
  std::int64_t allocated_bytes_ = 0;
};

}  // namespace stepcast::executor
