#pragma once

#include <vector>

#include "executor/run/local_job.hpp"
#include "executor/step/rank.hpp"
#include "stepcast/executor.hpp"

namespace stepcast::executor {

using Parameters = std::vector<DistributedOptimizer::Parameter>;
using LibraryOptions = DistributedOptimizer::Options;

/// A framework with an autograd and an allocator of its own, such as PyTorch. Its gradients lie wherever it last put
/// them, and are only read. It has made the ranks' weights equal, and moves them into the plan's buffers itself.
struct HostFramework {
  Allocator allocator;
  std::vector<bool> moves_weight;  ///< For each parameter. One that it cannot move gets a copy each step.
};

struct CallerJob : LocalJob {
  std::vector<OwnTensor> own_tensors;
  RankOptions rank_options;
};

/// What the file and the settings ask for on so many ranks, so that a framework can check and read them early.
Job resolve_for_framework(const Parameters& parameters, const LibraryOptions& options, int ranks);

/// The job of the caller's file and settings, with the parameters as its model. All ranks must call it.
CallerJob plan_for_caller(const Parameters& parameters, const LibraryOptions& options,
                          const std::optional<HostFramework>& framework, Network& network);

}  // namespace stepcast::executor
