#include "executor/library/attendance.hpp"

#include <algorithm>
#include <utility>

namespace stepcast::executor {

using kernels::AssignGradients;

Attendance::Attendance(Rank& rank, std::optional<Team> world, const std::vector<Array>& fixed_gradients)
    : rank_(rank),
      gradients_(rank.tensors.size()),
      noted_(rank.arena.zeros<float>(std::ssize(gradients_))),
      counts_(rank.arena.zeros<float>(std::ssize(gradients_))) {
  const auto tensors = static_cast<int>(gradients_.size());
  kernels::Segment noted = copy_segment({noted_}, {counts_}, tensors);
  take_noted_ = copy_kernel(rank, {&noted, 1});
  if (world) {
    sum_ = rank.device.prepare({"all_reduce of which tensors have a gradient",
                                *world,
                                {{.elements = tensors, .input = counts_, .output = counts_}}});
  }
  if (fixed_gradients.empty()) return;

  std::vector<kernels::Segment> segments;
  for (int tensor = 0; tensor < tensors; ++tensor) {
    segments.push_back(copy_segment(fixed_gradients[tensor], {}, rank.tensors[tensor].elements));
    segments.back().slot = tensor;
  }
  const PlacedTable placed = rank.arena.place(segments, 1);
  noted.formats.adds = true;
  look_and_add_noted_ = {kernels::Squares{placed.table}, rank.arena.combine(placed, 1, counts_, 0, tensors),
                         copy_kernel(rank, {&noted, 1})};
}

void Attendance::note(int tensor, const void* gradient) {
  if (std::exchange(gradients_[tensor], gradient) == gradient) return;
  const int first = tensor - tensor % AssignGradients::capacity;
  if (changed_runs_.empty() || changed_runs_.back() != first) changed_runs_.push_back(first);
}

void Attendance::flush() {
  for (const int first : changed_runs_) {
    AssignGradients assign{rank_.tensor_states + first, noted_ + first,
                           std::min(AssignGradients::capacity, static_cast<int>(gradients_.size()) - first)};
    std::copy_n(gradients_.begin() + first, assign.count, assign.addresses);
    rank_.device.launch(assign, Stream::main);
  }
  changed_runs_.clear();
}

void Attendance::count(bool looks) {
  flush();
  if (!looks) return rank_.device.launch(take_noted_, Stream::main);
  for (const kernels::Launch& launch : look_and_add_noted_) rank_.device.launch(launch, Stream::main);
}

const float* Attendance::share() {
  if (sum_) rank_.device.exchange(*sum_, Stream::main);
  return counts_;
}

}  // namespace stepcast::executor
