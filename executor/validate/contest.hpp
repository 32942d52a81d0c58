#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <vector>

#include "executor/measure/machine.hpp"
#include "executor/run/statistics.hpp"
#include "executor/validate/candidates.hpp"
#include "executor/validate/weight_check.hpp"
#include "sim/timeline/breakdown.hpp"
#include "sim/timeline/timeline.hpp"

namespace stepcast::executor {

/// The parts of a step that both a prediction and a measurement can tell apart. Communication counts while no kernel
/// hides it.
enum class Phase { compute, optimizer, communication, host };
inline constexpr std::array<std::string_view, 4> phase_names{"compute", "optimizer", "communication", "host"};

using Phases = std::array<double, phase_names.size()>;

Phases phases_of(const Breakdown& breakdown);

struct Outcome {
  Contender contender;
  double predicted_seconds = 0;
  Estimate measured_seconds;
  // Only rank 0 has these.
  Phases predicted_phases{};
  std::array<Estimate, phase_names.size()> measured_phases{};
  Timeline predicted;
  Timeline measured;
};

struct ContestOptions {
  /// One process runs rank 0 of each job, with a stand-in for each collective.
  bool rehearses = false;
  /// The steps after which the weights are compared, and their files. With no steps, they are not.
  RunOptions training{.steps = 0};
  double budget_seconds = 0;  ///< Once it is spent, no further round starts, whatever the noise.
};

/// The host's cost of launching a GEMM, which tells a wrong model from a host whose speed has changed.
struct HostSpeed {
  double calibrated_seconds = 0;
  Measured seconds;  ///< Between the rounds.
};

struct Contest {
  std::vector<Outcome> outcomes;
  DeviceInfo device;
  int rounds = 0;
  bool settled = false;  ///< Every interval became narrow enough within the budget.
  bool unfused_attention = false;
  std::optional<WeightCheck> weights;
  std::optional<HostSpeed> host;  ///< On a calibrated GPU, where the host may set a step's pace.
};

/// Predicts every contender under the `native` profile, and only then measures them, in rounds that take each in turn.
Contest hold_contest(const Machine& machine, const Cluster& cluster, std::vector<Contender> contenders,
                     const ContestOptions& options);

}  // namespace stepcast::executor
