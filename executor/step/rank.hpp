#pragma once

#include <optional>
#include <string>
#include <vector>

#include "executor/device/device.hpp"
#include "executor/network/network.hpp"
#include "executor/step/arena.hpp"
#include "executor/step/rank_memory.hpp"
#include "kernels/state.hpp"
#include "sim/plan/plan.hpp"

namespace stepcast::executor {

struct RankOptions {
  /// Steps without overflow after which the loss scale doubles; an overflow halves it. 0 keeps it fixed.
  int loss_scale_window = 0;
  /// Empty for one group with the plan's hyperparameters. Weight decay is each tensor's own.
  std::vector<Hyperparameters> groups;
  std::vector<int> group_of_tensor;
  std::vector<OwnTensor> own_tensors;
  GradientAccess gradient_access = GradientAccess::fixed;
  /// The caller's, in place of the device's own. It is then the one to know whether the buffers fit.
  Allocator allocator;
  /// The plan's own zeroing of the model's gradients is left out.
  bool caller_zeroes_gradients = false;
  /// This one process runs rank 0 of a larger plan, with stand-ins for its collectives.
  bool rehearses = false;
  /// Whatever else all ranks must agree on, besides the plan.
  std::string agreement;
};

/// One rank's part of a plan, in its device's memory: what the runner, the loaders and the checkpoints all work on.
/// The plan, the network and the device must outlive it.
class Rank {
 public:
  /// All ranks must call it. It confirms that they hold the same plan and have the memory, and then allocates.
  Rank(const Plan& whole_plan, Network& own_network, Device& own_device, RankOptions own_options = {});

  const Plan& plan;
  Network& network;
  Device& device;
  const int number;
  const Program& program;
  const std::vector<Tensor>& tensors;
  const RankOptions options;
  RankMemory memory;
  Arena arena;

  // In device memory.
  kernels::Counters* counters = nullptr;
  kernels::Group* groups = nullptr;
  kernels::TensorState* tensor_states = nullptr;

  /// The count of updates at which the state lacks what the plan's steps leave for each other.
  std::int64_t fresh_at = 0;

  int group_count() const { return options.groups.empty() ? 1 : static_cast<int>(options.groups.size()); }
  const kernels::Group* group_of(int tensor) const {
    return groups + (options.group_of_tensor.empty() ? 0 : options.group_of_tensor[tensor]);
  }
  std::vector<Fragment> own_fragments(const ShardLayout& layout, Extent extent) const {
    return layout.fragments(extent, layout.owners.index_of(number));
  }

  // These wait for the main stream.
  kernels::Counters read_counters() const;
  void write_counters(const kernels::Counters& values) const;
  /// For each tensor, the updates for which no rank had a gradient of it.
  std::vector<std::int64_t> read_missed_updates() const;
  void write_missed_updates(std::span<const std::int64_t> missed) const;

 private:
  std::vector<kernels::TensorState> read_tensor_states() const;
};

kernels::Group group_from(const Hyperparameters& hyper);

}  // namespace stepcast::executor
