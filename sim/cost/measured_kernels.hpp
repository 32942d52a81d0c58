#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "sim/cluster/calibration.hpp"
#include "sim/model/work.hpp"

namespace stepcast {

/// One launch of the work as a sample without its time, or nothing for work whose time the user stated:
///
///     gemm                            m, n, k, batch, bytes of an output element, accumulates; then 1 for fp32
///                                     without TF32
///     attention, attention backward   batch, heads, kv_heads, queries, keys, head_dim, causal
///     memory, or `own_kernel`         bytes
///
/// `own_kernel` names one of our executor's kernels, each of which reaches its own share of a copy's rate.
std::optional<KernelSample> sample_of(const Work& work, std::string_view own_kernel = {});

/// Corrects a model's times by how far it missed the measured kernels of the nearest shapes. The model supplies the
/// steps between them, such as those of waves, and a shape that was measured gets its own time.
class MeasuredKernels {
 public:
  MeasuredKernels(const std::vector<KernelSample>& samples, const std::function<double(const Work&)>& model_seconds);

  /// Measured over modelled time; 1 where nothing of the kind was measured.
  double factor(const Work& work, std::string_view own_kernel) const;

 private:
  struct Point {
    DType type;
    std::vector<double> place;
    double log_factor;
  };

  std::map<std::string, std::vector<Point>, std::less<>> points_;
};

}  // namespace stepcast
