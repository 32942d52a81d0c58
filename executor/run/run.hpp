#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "executor/device/device.hpp"
#include "executor/network/network.hpp"
#include "executor/run/local_job.hpp"
#include "executor/state/safetensors.hpp"
#include "executor/step/sparse_memory.hpp"
#include "sim/timeline/timeline.hpp"

namespace stepcast::executor {

struct RunOptions {
  std::int64_t steps = 1;
  std::uint64_t seed = 0;
  /// 0 fixes the loss scale at the job's. Without one, a checkpoint's goes on, or else an automatic scale has its own.
  std::optional<int> loss_scale_window;
  bool automatic_loss_scale = false;  ///< As in the LocalJob, from which `run_job` takes it.
  bool with_load = true;              ///< Runs the model's forward and backward load.
  // Each is empty where it is not wanted.
  std::filesystem::path weights;
  std::filesystem::path gradients;
  std::filesystem::path resume;
  std::filesystem::path save;
  std::filesystem::path trace;
  bool drops_state = false;  ///< Of `resume`, what the job has no room for.
  bool overwrites = false;   ///< `save` may replace weights, or a checkpoint of more steps.
  /// Called before each step, with how many of this run's are done, and once more after the last.
  std::function<void(std::int64_t)> on_step;
  /// Asked after each step. If it is true on any rank, the run ends there and saves. All ranks have one, or none.
  std::function<bool()> asked_to_stop;
};

/// The same on every rank, but for the memory and the outcomes.
struct RunReport {
  /// The slowest rank's median over the timed steps: those that were not skipped, less the warm-up if any remain.
  double step_seconds = 0;
  std::int64_t steps = 0;  ///< Fewer than asked for if the run was stopped.
  std::int64_t timed_steps = 0;
  std::int64_t skipped_steps = 0;
  std::int64_t first_step = 0;
  bool used_graph = false;
  double gradient_norm = 0;  ///< Of the last step.
  double loss_scale = 1;     ///< For the next.
  int loss_scale_window = 0;
  std::filesystem::path checkpoint;    ///< Where it was saved, on rank 0.
  double received_bytes = 0;           ///< By the mean rank in the mean step, in the optimizer's calls.
  std::int64_t updates = 0;            ///< Since the start of training.
  std::vector<GroupOutcome> outcomes;  ///< Of the last step.
  Timeline timeline;                   ///< Of the traced step, on rank 0.
  std::int64_t buffer_bytes = 0;
  std::int64_t table_bytes = 0;
  std::int64_t load_bytes = 0;  ///< 0 where there was no load.
  bool unfused_attention = false;
};

/// The window that the options come to. All ranks must call it.
int loss_scale_window_of(const RunOptions& options, Network& network);
/// Loads the checkpoint, or the weights of a file or of the seed, and returns the first step. All ranks must call it.
std::int64_t load_start(Rank& rank, const RunOptions& options);
std::optional<TensorFile> open_gradients(const RunOptions& options);

/// Checks the files against the plan without a device, and returns warnings. Only a `writer` tries the outputs.
std::vector<std::string> check_files(const Plan& plan, const RunOptions& options, bool writer);

/// Runs the job's steps. All ranks must call it. Weights that end up not finite are a CheckFailure.
RunReport run_job(const LocalJob& local, RunOptions options, Network& network, Device& device);

}  // namespace stepcast::executor
