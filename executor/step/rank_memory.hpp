#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "executor/step/arena.hpp"
#include "kernels/table.hpp"
#include "sim/plan/plan.hpp"

namespace stepcast::executor {

/// Elements in device memory.
struct Array {
  void* data = nullptr;
  kernels::Type type = kernels::Type::fp32;

  Array from(std::int64_t element) const { return {kernels::advanced(data, type, element), type}; }
};

/// The segment that converts `elements` from one array into another. An input without data reads as zeros.
inline kernels::Segment copy_segment(Array from, Array to, std::int64_t elements) {
  return {.input = from.data, .output = to.data, .elements = elements, .formats = {from.type, to.type}};
}

/// A tensor that the library's caller keeps. Either array may be without data.
struct OwnTensor {
  Array weight;
  Array gradient;
};

/// How the kernels reach a caller's gradients.
enum class GradientAccess {
  fixed,     ///< At the addresses of the OwnTensors.
  moving,    ///< Through each tensor's state on the device, which says where its gradient lies in this step.
  in_place,  ///< As `moving`, on a lone rank whose plan only copies them: the update reads them where they are.
};

/// The buffers of one rank's program. Where the plan keeps weights or gradients apart from its own buffers and the
/// caller has all of them, the caller's arrays take that buffer's place.
class RankMemory {
 public:
  /// Allocates nothing yet. `own` is empty, or has an entry for each tensor.
  RankMemory(const Plan& plan, int rank, std::vector<OwnTensor> own, GradientAccess access = GradientAccess::fixed);

  /// Throws a MachineError that lists the need, if it exceeds `available_bytes`.
  void require_fit(const DeviceInfo& device) const;
  void allocate(const Allocator& allocator);
  std::int64_t bytes() const;

  void* address(const Range& range) const;
  float* floats(const Range& range) const { return static_cast<float*>(address(range)); }
  /// Null for `no_buffer`.
  float* floats(BufferId buffer) const { return floats(Range{buffer}); }
  Array array(const Range& range) const;
  Array array(const View& view, const Fragment& fragment, const ShardLayout& layout) const {
    return array({view.buffer, view.offset_of(fragment, layout)});
  }
  Array weight(int tensor) const;
  Array gradient(int tensor) const;
  bool holds_gradients(BufferId buffer) const;
  /// False for a buffer whose place the caller's arrays take.
  bool has(BufferId buffer) const { return slots_[buffer].needed; }

 private:
  struct Slot {
    bool needed = true;
    bool registered = false;
    void* data = nullptr;
  };

  void replace_by_own_arrays(GradientAccess access);
  void note_use(const Collective& collective);

  const Program& program_;
  int rank_;
  std::vector<OwnTensor> own_;
  std::vector<Slot> slots_;
};

}  // namespace stepcast::executor
