#pragma once

#include <cstdint>
#include <filesystem>

#include "executor/state/safetensors.hpp"
#include "executor/step/rank.hpp"

namespace stepcast::executor {

inline constexpr int checkpoint_format_version = 1;

// All ranks must call those that take a Rank, and all of them throw if one does.

/// Refuses a checkpoint that the format cannot hold, before any step is spent on it.
void require_savable(Rank& rank);

/// Rank 0 writes the file as the owners send it their fragments. It appears whole or not at all, and state that is
/// not finite is a CheckFailure. `steps` counts skipped ones too.
void save_checkpoint(Rank& rank, std::int64_t steps, const std::filesystem::path& path);

struct ResumeOptions {
  bool drops_state = false;          ///< Otherwise state that the plan has no room for is an InputError.
  bool restarts_loss_scale = false;  ///< The plan's loss scale holds, even if the saved one was state.
};

/// Every rank reads its own fragments, once the file has proved whole and right for the model. Returns its `steps`.
std::int64_t load_checkpoint(Rank& rank, const std::filesystem::path& path, ResumeOptions options = {});

/// Makes the checks that need only the header, and returns the counters.
kernels::Counters require_checkpoint(const Plan& plan, const TensorFile& file);

}  // namespace stepcast::executor
