#include "executor/state/checkpoint_values.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "executor/state/checkpoint_format.hpp"
#include "executor/state/sparse_state.hpp"
#include "executor/step/shard.hpp"

namespace stepcast::executor {
namespace {

/// Where a tensor of the file goes.
struct Room {
  Field field = Field::param;
  DType type = DType::fp32;
};

DType kept_type(const Program& program, int tensor, const Partition* partition, Field field) {
  const auto type_of = [&](BufferId buffer) { return program.buffers[buffer].type; };
  if (partition == nullptr) return type_of(program.storage[tensor].weight.buffer);
  // Scaled fp16 has other values under each layout, so none can be told from a wider one.
  if (partition->master_format == MasterFormat::scaled && type_of(partition->exp_avg) == DType::fp16)
    return DType::fp32;
  if (field != Field::param) return type_of(partition->exp_avg);
  if (partition->master_format == MasterFormat::remainders) return DType::fp32;
  return type_of(partition->master_format == MasterFormat::absent ? partition->outgoing.buffer : partition->master);
}

std::map<std::string, Room> rooms_of(const Plan& plan, const TensorFile& file) {
  std::map<const Program*, std::vector<Home>> homes;
  for (const Program& program : plan.programs) homes[&program] = homes_of(program);
  std::map<std::string, Room> rooms;
  for (const WholeTensor& whole : whole_tensors(plan)) {
    const auto [rank, tensor] = whole.parts.front();
    const Program& program = plan.program_of(rank);
    for (const Field field : fields_of(plan, whole)) {
      rooms[checkpoint_name(field, whole.name)] = {
          field, kept_type(program, tensor, homes[&program][tensor].partition, field)};
    }
  }
  for (const std::string& name : loaded_residuals(plan, file)) rooms[name] = {};
  return rooms;
}

/// Thresholds and regions are not: a step can make them anew.
bool is_state(const std::string& name) {
  return is_residual(name) ||
         std::ranges::any_of(all_fields, [&](Field field) { return name.starts_with(checkpoint_name(field, "")); });
}

[[noreturn]] void refuse_loss(const TensorFile& file, const std::string& name, const std::string& fate) {
  throw InputError(
      {file.name()},
      fmt::format("holds \"{}\", which this job's optimizer would {}; resume under "
                  "settings that keep it, or accept the loss with --drop-state (in the library, drops_state)",
                  name, fate));
}

void check_piece(const TensorFile& file, const std::string& name, const Room* room, bool drops_state,
                 std::span<const float> values) {
  if (room == nullptr) {
    if (std::ranges::any_of(values, [](float value) { return value != 0; })) refuse_loss(file, name, "leave out");
    return;
  }
  const auto odd = std::ranges::find_if_not(values, [&](float value) { return is_usable(room->field, value); });
  if (odd != values.end())
    throw InputError({file.name()}, fmt::format("\"{}\" holds {}; use an earlier checkpoint", name, *odd));
  if (drops_state || room->type == DType::fp32) return;
  const auto is_rounded = [type = kernel_type(room->type)](float value) {
    return kernels::rounded(value, type) != value;
  };
  if (std::ranges::any_of(values, is_rounded)) refuse_loss(file, name, fmt::format("round to {}", name_of(room->type)));
}

}  // namespace

void check_checkpoint_values(const Rank& rank, TensorFile& file, bool drops_state) {
  const std::map<std::string, Room> rooms = rooms_of(rank.plan, file);
  HostCopy pieces(rank.device);
  std::int64_t turn = 0;
  for (const auto& entry : file.entries()) {
    const std::string& name = entry.first;
    const auto found = rooms.find(name);
    const Room* room = found != rooms.end() ? &found->second : nullptr;
    if (room == nullptr && (drops_state || !is_state(name))) continue;
    file.require(name, entry.second.elements);
    pieces.for_pieces(entry.second.elements, [&](std::int64_t first, std::span<float> values) {
      if (turn++ % rank.network.size() != rank.number) return;
      file.read(name, first, values);
      check_piece(file, name, room, drops_state, values);
    });
  }
}

}  // namespace stepcast::executor
