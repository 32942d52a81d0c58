#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "sim/base/dtype.hpp"

namespace stepcast {

/// The median of repeated measurements, with their interquartile range as a share of it.
struct Measured {
  double value = 0;
  double spread = 0;
};

/// The time of one launch. sim/cost/measured_kernels.hpp says what `kernel` and `shape` mean.
struct KernelSample {
  std::string kernel;
  DType type = DType::bf16;
  std::vector<std::int64_t> shape;
  Measured seconds;
};

/// A measurement that is kept as a record; what the model takes from it is in the cluster's other figures.
struct RecordedFigure {
  std::string name;  ///< Ends with its unit.
  Measured measured;
};

/// What `stepcast calibrate` measured on one kind of device. It corrects the cost model for that device alone.
struct Calibration {
  std::string device;
  bool is_cpu = false;
  int ranks = 0;
  int nodes = 0;
  // The host's cost of each, under the `native` profile.
  double launch_seconds = 0;
  double event_seconds = 0;
  double collective_seconds = 0;
  double interference_scale = 1;  ///< Measured over modelled time that traffic costs the kernels beside it.
  double transfer_slowdown = 1;   ///< How many times as long a collective takes beside GEMMs.
  std::vector<KernelSample> kernels;
  std::vector<RecordedFigure> figures;
  // The host's cost of a library's call. With 0 it is `launch_seconds`.
  double gemm_launch_seconds = 0;
  double attention_launch_seconds = 0;
  double graph_saving_seconds = 0;  ///< How much sooner a kernel follows the last as a graph's node.
};

}  // namespace stepcast
