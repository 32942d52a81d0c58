#include "executor/step/launches.hpp"

#include <algorithm>
#include <utility>

#include "executor/step/shard.hpp"

namespace stepcast::executor {
namespace {

using kernels::Segment;

kernels::Scalar scalar_at(const Rank& rank, const Range& range) {
  const Array array = rank.memory.array(range);
  return {array.data, array.type};
}

Launches build(Rank& /*rank*/, const PricedOnly& /*action*/) { return {}; }

Launches build(Rank& rank, const Flatten& action) {
  if (!rank.memory.has(action.to.buffer)) return {};
  const ShardLayout& layout = rank.program.partitions[action.partition].layout;
  const Array to = rank.memory.array({action.to.buffer, action.to.shift + action.extent.begin, action.extent.size()});
  std::vector<Segment> segments;
  std::int64_t covered = action.extent.begin;
  // Padding takes the type of a gradient, so that the table keeps to one format.
  Array padding;
  const auto pad_to = [&](std::int64_t end) {
    const std::int64_t begin = std::exchange(covered, end);
    segments.push_back(copy_segment(padding, to.from(begin - action.extent.begin), end - begin));
  };
  for (int index = layout.first_placement_after(covered); index < std::ssize(layout.placements); ++index) {
    const auto& [tensor, extent] = layout.placements[index];
    if (extent.begin >= action.extent.end) break;
    const Array gradient = rank.memory.gradient(tensor);
    padding.type = gradient.type;
    pad_to(std::max(covered, extent.begin));
    const std::int64_t begin = std::exchange(covered, std::min(extent.end, action.extent.end));
    segments.push_back(gradient_segment(rank, tensor, gradient, begin - extent.begin,
                                        to.from(begin - action.extent.begin), covered - begin));
    segments.back().norm_weight = static_cast<float>(rank.tensors[tensor].norm_weight);
  }
  pad_to(action.extent.end);

  const PlacedTable placed = rank.arena.place(segments, action.squares.exists() ? 1 : 0);
  const kernels::Convert convert{placed.table, action.scale};
  if (!action.squares.exists()) return {convert};
  return {convert, rank.arena.combine(placed, 1, rank.memory.floats(action.squares), 0, 1)};
}

Launches build(Rank& rank, const Fill& action) {
  if (rank.options.caller_zeroes_gradients && rank.memory.holds_gradients(action.target.buffer)) return {};
  // Zeros are the same bits in every type, whole numbers included.
  const std::int64_t width = bytes_of(rank.program.buffers[action.target.buffer].type);
  const kernels::Type type = width == 4 ? kernels::Type::fp32 : width == 2 ? kernels::Type::fp16 : kernels::Type::e5m2;
  const Segment zeros =
      copy_segment({nullptr, type}, {rank.memory.address(action.target), type}, action.target.elements);
  return {copy_kernel(rank, {&zeros, 1})};
}

Launches scaled_copy(Rank& rank, const Copy& copy, float factor, const Range& multiplier) {
  Segment segment = copy_segment(rank.memory.array(copy.from), rank.memory.array(copy.to), copy.to.elements);
  segment.formats.adds = copy.adds;
  return {kernels::Convert{rank.arena.place({&segment, 1}).table, factor, scalar_at(rank, multiplier)}};
}

Launches build(Rank& rank, const Scale& action) {
  return scaled_copy(rank, {action.target, action.target}, action.factor, action.multiplier);
}

Launches build(Rank& rank, const Copy& action) { return scaled_copy(rank, action, 1, {}); }

Launches build(Rank& rank, const PackGradients& action) {
  std::vector<Segment> segments;
  Array packed = rank.memory.array(action.packed);
  for (const int tensor : rank.program.tensor_lists[action.tensor_list]) {
    const Array gradient = rank.memory.gradient(tensor);
    const std::int64_t elements = rank.tensors[tensor].elements;
    segments.push_back(action.back ? copy_segment(packed, gradient, elements)
                                   : copy_segment(gradient, packed, elements));
    packed = packed.from(elements);
  }
  return {copy_kernel(rank, segments)};
}

Launches build(Rank& rank, const ShardSquares& action) {
  const Partition& partition = rank.program.partitions[action.partition];
  const ShardLayout& layout = partition.layout;
  std::vector<Segment> segments;
  for (const Fragment& fragment : rank.own_fragments(layout, layout.whole())) {
    const int tensor = layout.placements[fragment.placement].tensor;
    segments.push_back(rank.memory.has(partition.reduced.buffer)
                           ? copy_segment(rank.memory.array(partition.reduced, fragment, layout), {}, fragment.elements)
                           : gradient_segment(rank, tensor, rank.memory.gradient(tensor), fragment.tensor_offset, {},
                                              fragment.elements));
    segments.back().norm_weight = static_cast<float>(action.weight * rank.tensors[tensor].norm_weight);
  }
  const PlacedTable placed = rank.arena.place(segments, 1);
  return {kernels::Squares{placed.table}, rank.arena.combine(placed, 1, rank.memory.floats(action.squares), 0, 1)};
}

Launches build(Rank& rank, const ClipFactor& action) {
  return {kernels::ClipFactor{.squares = rank.memory.floats(action.squares),
                              .square_count = static_cast<int>(action.squares.elements),
                              .counters = rank.counters,
                              .max_norm = static_cast<float>(rank.plan.hyper.max_grad_norm),
                              .divisor = static_cast<float>(action.divisor),
                              .multiplier = scalar_at(rank, action.multiplier),
                              .verdict = rank.memory.floats(action.verdict)}};
}

Launches build(Rank& rank, const Unpack& action) {
  const ShardLayout& layout = rank.program.partitions[action.partition].layout;
  std::vector<Segment> segments;
  for (const Fragment& fragment : layout.fragments(action.extent)) {
    const Array weight = rank.memory.weight(layout.placements[fragment.placement].tensor);
    segments.push_back(copy_segment(rank.memory.array(action.from, fragment, layout),
                                    weight.from(fragment.tensor_offset), fragment.elements));
  }
  const auto* control = static_cast<const kernels::Control*>(rank.memory.address(action.control));
  return {kernels::Convert{rank.arena.place(segments, 0, control).table}};
}

}  // namespace

kernels::Convert copy_kernel(Rank& rank, std::span<const Segment> segments) {
  return {rank.arena.place(segments).table};
}

Launches launches_of(Rank& rank, const Action& action) {
  return std::visit([&](const auto& alternative) { return build(rank, alternative); }, action);
}

Launches launches_alone(Rank& rank, const Collective& collective) {
  if (!rank.memory.has(collective.input.buffer)) return {};
  const bool scales = collective.reduction == Reduction::premultiplied_sum;
  if (!scales && rank.memory.address(collective.input) == rank.memory.address(collective.output)) return {};
  if (collective.type == DType::int32 || collective.type == DType::int64) {
    const auto words = [&](const Range& range) { return static_cast<std::uint32_t*>(rank.memory.address(range)); };
    return {
        kernels::sparse::CopyWords{{words(collective.input)},
                                   {words(collective.output)},
                                   collective.elements * bytes_of(collective.type) / 4,
                                   static_cast<kernels::sparse::Part*>(rank.memory.address(collective.count.actual))}};
  }
  return scaled_copy(rank, {collective.input, collective.output}, 1, scales ? collective.multiplier : Range{});
}

}  // namespace stepcast::executor
