#pragma once

#include <span>
#include <vector>

#include "sim/base/notes.hpp"
#include "sim/cost/collective_fit.hpp"

namespace stepcast {

/// A sweep whose large sizes all take this many times as long as predicted points to a fault, not to a constant.
inline constexpr double unhealthy_slowdown = 2;

enum class SweepUse { fitted, too_slow, unusable };

struct SweepOutcome {
  SweepUse use = SweepUse::unusable;
  BenchmarkErrors before;
  BenchmarkErrors after;
};

struct SweepCalibration {
  ClusterSpec spec;
  std::vector<SweepOutcome> sweeps;  ///< In the order given.

  bool fitted_any() const;
};

struct CalibrationOptions {
  Environment env;         ///< As it was when the sweeps ran.
  bool fits_slow = false;  ///< Fits unhealthy sweeps too. They are still warned of.
};

/// Fits the constants of `base` to the sweeps. Each sweep that is left out, or that the hardware cannot explain, gets
/// a warning.
SweepCalibration calibrate(const ClusterSpec& base, std::span<const MeasuredSweep> sweeps,
                           const CalibrationOptions& options, Notes& notes);

}  // namespace stepcast
