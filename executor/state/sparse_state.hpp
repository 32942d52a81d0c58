#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "executor/state/safetensors.hpp"
#include "executor/step/rank.hpp"

namespace stepcast::executor {

// What a sparse reduction adds to a checkpoint. For a plan without one, these add and do nothing.

/// A tensor of the file that one rank alone holds.
struct RankTensor {
  std::string name;
  int owner = 0;
  std::int64_t elements = 0;
  std::function<void(std::int64_t first, std::span<float> values)> read;  ///< Only on its owner.
};

/// This rank's residual of a placement's extent, as so many updates have left it. The plan must have residuals.
Array residual_of(const Rank& rank, Extent extent, std::int64_t updates);
/// The residuals, and the thresholds and regions, as so many updates have left them.
std::vector<RankTensor> sparse_tensors(const Rank& rank, std::int64_t updates);
/// Names the settings under which the thresholds and regions hold.
void add_sparse_metadata(const Rank& rank, std::int64_t updates, Metadata& metadata);

bool is_residual(const std::string& name);
/// The names of the file's residuals that `load_sparse_state` reads.
std::vector<std::string> loaded_residuals(const Plan& plan, const TensorFile& file);

/// Throws an InputError unless `load_sparse_state` would succeed.
void require_sparse_state(const Plan& plan, const TensorFile& file);
/// The residuals of another number of ranks are dealt out so that their mean stays. Where the file's thresholds do
/// not hold, the next step computes its own.
void load_sparse_state(Rank& rank, TensorFile& file, std::int64_t updates);

}  // namespace stepcast::executor
