#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "executor/run/run.hpp"
#include "executor/state/load.hpp"
#include "executor/validate/sparse_reference.hpp"

namespace stepcast::executor {

/// What a reference starts from, and what it is fed.
struct ReferenceInputs {
  /// Fills in a field of a rank's tensor before the first step. The values arrive as zeros.
  std::function<void(Field field, const Share& share, std::span<float> values)> start;
  /// What a rank's backward pass yields for one of its tensors, without the loss scale.
  std::function<void(std::int64_t step, int rank, int tensor, std::span<float> values)> gradient;
  /// Optional. Hears after each step whether it was skipped, which moves the loss scale.
  std::function<void(bool skipped)> after_step;
  /// Of an element, where the gradients are independent noise.
  std::optional<double> gradient_variance;
  std::int64_t updates = 0;  ///< Before the first step.
  /// Fills in what a sparse scheme's group has kept from those updates.
  std::function<void(int group, SparseReference::State& state)> resume_group;
};

/// What a run with these options takes, once it has loaded its start into `rank`. `plan` has the same tensors as the
/// rank's, and must outlive the result.
ReferenceInputs inputs_of_run(const Rank& rank, const Plan& plan, DType model_type, const RunOptions& options);

}  // namespace stepcast::executor
