#pragma once

#include "executor/state/safetensors.hpp"
#include "executor/step/rank.hpp"

namespace stepcast::executor {

/// Reads this rank's share of a checkpoint that `require_checkpoint` accepted. Throws an InputError for a value that
/// is not finite, and, unless `drops_state`, for one that the plan would leave out or round.
void check_checkpoint_values(const Rank& rank, TensorFile& file, bool drops_state);

}  // namespace stepcast::executor
