#pragma once

#include <functional>
#include <span>

#include "executor/measure/machine.hpp"
#include "sim/cluster/calibration.hpp"

namespace stepcast::executor {

/// The host's cost of one call of each kind.
struct LaunchTimes {
  double kernel_seconds = 0;
  double gemm_seconds = 0;
  double attention_seconds = 0;
  double event_seconds = 0;
};

/// Of one kind, over at least one sample.
Measured summarise(std::span<const LaunchTimes> samples, double LaunchTimes::* kind);

struct LaunchedPass {
  LaunchTimes launches;
  double seconds = 0;  ///< Until the device had finished it.
};

/// Repeats a pass without a pause, and gives the medians of those that follow a warm-up. A core that has just been
/// waiting need not launch at the speed of one that runs step after step.
LaunchTimes sustained_launch_times(const std::function<LaunchedPass()>& launch_pass);

/// The same for a pass so small that no queue fills, on a freshly opened device, as a job's steps are measured. It
/// takes about half a second. A host's speed drifts, so one result does not stand for long.
LaunchTimes time_launches(const Machine& machine);

}  // namespace stepcast::executor
