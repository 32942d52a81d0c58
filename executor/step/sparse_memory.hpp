#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "executor/step/rank.hpp"
#include "kernels/sparse/selection.hpp"
#include "sim/plan/sparse/layout.hpp"

namespace stepcast::executor {

/// One group's part of a SparseLayout, at this rank's addresses and in the kernels' types.
class SparseMemory {
 public:
  template <class T>
  using Kept = kernels::sparse::Kept<T>;
  // Which of the two copies of what a step changes.
  static constexpr int old_copy = 0;
  static constexpr int new_copy = 1;

  SparseMemory(const Rank& rank, int group) : rank_(rank), layout_(*rank.program.sparse), group_(group) {}

  /// Null where the range does not exist.
  template <class T>
  T* at(const Range& range) const {
    return static_cast<T*>(rank_.memory.address(range));
  }

  int elements() const { return static_cast<int>(layout_.groups[group_].elements); }
  /// With the zeros that follow.
  kernels::sparse::Window window(bool own_region = false) const;
  kernels::sparse::Scratch scratch() const;
  kernels::sparse::Record* record() const { return at<kernels::sparse::Record>(layout_.records) + group_; }

  Array gradients() const { return rank_.memory.array(layout_.part_of(layout_.gradients, group_)); }
  float* output() const { return at<float>(layout_.part_of(layout_.output, group_)); }
  Kept<float> residual(int copy) const;

  // These are empty where the scheme keeps none.
  Kept<std::uint32_t> state(int copy) const { return state_word<std::uint32_t>(0, copy); }
  Kept<float> local_threshold() const { return state_word<float>(0, new_copy); }
  Kept<float> global_threshold() const { return state_word<float>(1, new_copy); }
  kernels::sparse::Regions regions() const;

 private:
  template <class T>
  Kept<T> state_word(std::int64_t word, int copy) const {
    if (word >= layout_.state_words_of_group()) return {};
    return {at<T>(layout_.state) + group_ * layout_.state_words_of_group() + word, layout_.state.elements / 2,
            rank_.counters, copy};
  }

  const Rank& rank_;
  const SparseLayout& layout_;
  int group_;
};

/// What one group's latest sparse reduction did on a rank.
struct GroupOutcome {
  std::int64_t selected = 0;
  double threshold = 0;
  // Of a scheme that keeps only the largest sums.
  std::optional<std::int64_t> kept;
  std::optional<double> global_threshold;
  /// With `optimizer.diagnostics`: how far the output lies from the k largest of the dense mean of gradient plus
  /// residual, over the norm of the dense mean gradient.
  std::optional<double> distance;
};

/// Waits for the main stream. Empty where the plan selects nothing.
std::vector<GroupOutcome> read_outcomes(const Rank& rank);

}  // namespace stepcast::executor
