#pragma once

#include <vector>

#include "sim/cluster/cluster.hpp"
#include "sim/job/descriptor.hpp"

namespace stepcast {

/// The settings of the job's optimizer, and of NCCL, that leave the arithmetic alone.
std::vector<Axis> optimizer_axes(const Job& job, const Cluster& cluster);
/// The types in which gradients and weights travel, and sparse schemes.
std::vector<Axis> arithmetic_axes(const Job& job);
/// The parallel layout, the micro-batch and recomputation.
std::vector<Axis> layout_axes(const Job& job, const Cluster& cluster);

}  // namespace stepcast
