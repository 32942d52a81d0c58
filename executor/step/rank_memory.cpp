#include "executor/step/rank_memory.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <stdexcept>

#include "sim/base/errors.hpp"
#include "sim/base/units.hpp"
#include "sim/plan/sparse/layout.hpp"

namespace stepcast::executor {
namespace {

std::int64_t size_of(const Buffer& buffer) { return buffer.elements * bytes_of(buffer.type); }

}  // namespace

RankMemory::RankMemory(const Plan& plan, int rank, std::vector<OwnTensor> own, GradientAccess access)
    : program_(plan.program_of(rank)), rank_(rank), own_(std::move(own)), slots_(program_.buffers.size()) {
  if (!own_.empty()) replace_by_own_arrays(access);
  for (const Partition& partition : program_.partitions) {
    slots_[partition.reduced.buffer].needed = slots_[partition.outgoing.buffer].needed = true;
  }
  if (program_.sparse) slots_[program_.sparse->gradients.buffer].needed = true;
  for (const StepVariant& variant : program_.variants) {
    for (const Operation& operation : variant.operations) {
      if (const auto* collective = std::get_if<Collective>(&operation.body)) note_use(*collective);
    }
  }
  if (access != GradientAccess::in_place) return;
  for (const Partition& partition : program_.partitions) slots_[partition.reduced.buffer].needed = false;
}

void RankMemory::replace_by_own_arrays(GradientAccess access) {
  for (const bool is_own : {true, false}) {
    const auto note = [&](const Range& stored, bool caller_has_it) {
      if (stored.exists() && caller_has_it == is_own) slots_[stored.buffer].needed = !is_own;
    };
    for (std::size_t tensor = 0; tensor < own_.size(); ++tensor) {
      note(program_.storage[tensor].weight, own_[tensor].weight.data != nullptr);
      note(program_.storage[tensor].gradient, own_[tensor].gradient.data != nullptr || access != GradientAccess::fixed);
    }
  }
}

void RankMemory::note_use(const Collective& collective) {
  for (const Range& range : {collective.input, collective.output}) {
    if (!range.exists()) continue;
    slots_[range.buffer].needed = true;
    slots_[range.buffer].registered |= collective.registered;
  }
}

std::int64_t RankMemory::bytes() const {
  std::int64_t total = 0;
  for (std::size_t id = 0; id < slots_.size(); ++id) total += slots_[id].needed ? size_of(program_.buffers[id]) : 0;
  return total;
}

void RankMemory::require_fit(const DeviceInfo& device) const {
  if (bytes() <= device.available_bytes) return;
  std::map<std::string_view, std::int64_t> items;
  for (std::size_t id = 0; id < slots_.size(); ++id) {
    if (slots_[id].needed) items[program_.buffers[id].name] += size_of(program_.buffers[id]);
  }
  std::string list;
  for (const auto& [name, size] : items) {
    if (size * 1000 >= bytes()) list += fmt::format("\n  {:>12}  {}", format_bytes(size), name);
  }
  throw MachineError(
      fmt::format("out of memory: a rank needs {}, and has {} of its {}:{}\nUse more devices, shard "
                  "the state over more ranks, or try a smaller model, as with --set model.layers=2",
                  format_bytes(bytes()), format_bytes(device.available_bytes), device.name, list));
}

void RankMemory::allocate(const Allocator& allocator) {
  for (std::size_t id = 0; id < slots_.size(); ++id) {
    if (slots_[id].needed) slots_[id].data = allocator(size_of(program_.buffers[id]), slots_[id].registered);
  }
}

void* RankMemory::address(const Range& range) const {
  if (!range.exists()) return nullptr;
  const Buffer& buffer = program_.buffers[range.buffer];
  const std::int64_t offset = range.offset_on(rank_);
  if (slots_[range.buffer].data == nullptr || offset < 0 || offset + range.elements > buffer.elements) {
    throw std::logic_error(fmt::format("the plan reaches outside its buffer \"{}\"", buffer.name));
  }
  return static_cast<std::byte*>(slots_[range.buffer].data) + offset * bytes_of(buffer.type);
}

Array RankMemory::array(const Range& range) const {
  if (!range.exists()) return {};
  return {address(range), kernel_type(program_.buffers[range.buffer].type)};
}

Array RankMemory::weight(int tensor) const {
  const Range& stored = program_.storage[tensor].weight;
  return slots_[stored.buffer].needed ? array(stored) : own_[tensor].weight;
}

Array RankMemory::gradient(int tensor) const {
  const Range& stored = program_.storage[tensor].gradient;
  return !stored.exists() || slots_[stored.buffer].needed ? array(stored) : own_[tensor].gradient;
}

bool RankMemory::holds_gradients(BufferId buffer) const {
  return std::ranges::any_of(program_.storage,
                             [buffer](const TensorStorage& storage) { return storage.gradient.buffer == buffer; });
}

}  // namespace stepcast::executor
