#pragma once

#include <span>
#include <vector>

#include "executor/network/network.hpp"
#include "sim/cluster/calibration.hpp"

namespace stepcast::executor {

/// Of at least one sample.
Measured summarise(std::vector<double> samples);

/// A mean with its 95% confidence interval, which is infinite for fewer than two samples.
struct Estimate {
  double mean = 0;
  double half_width = 0;
};
Estimate estimate(std::span<const double> samples);
/// The same without the highest and the lowest fifth, with Yuen's interval. Other work on a machine only ever adds
/// time, so a plain mean lies above the medians that a calibration keeps.
Estimate trimmed_estimate(std::vector<double> samples);

/// The largest of all ranks' values. It is also a barrier.
double largest_over_ranks(Network& network, double value);

}  // namespace stepcast::executor
