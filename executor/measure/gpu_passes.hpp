#pragma once

#include <span>
#include <vector>

#include "executor/measure/machine.hpp"
#include "sim/cluster/calibration.hpp"
#include "sim/job/job.hpp"

namespace stepcast::executor {

struct GpuPassTimes {
  std::vector<KernelSample> kernels;
  Measured stamp_seconds;         ///< What timing a kernel between two events adds to it.
  Measured graph_saving_seconds;  ///< For each launch.
};

/// Repeats each job's forward and backward pass until the power limit has set the clock, and times its kernels there.
/// A kernel on its own would run at a clock, and from a cache, that no step gives it. The first job must be so small
/// that the gaps between its kernels show what a graph saves.
GpuPassTimes time_gpu_passes(const Machine& machine, std::span<const Job> jobs);

}  // namespace stepcast::executor
