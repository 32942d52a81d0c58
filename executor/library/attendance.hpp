#pragma once

#include <optional>
#include <vector>

#include "executor/step/launches.hpp"

namespace stepcast::executor {

/// Tells the device where this rank's gradients lie, and which tensors have one on any rank. All its work is queued on
/// the main stream, so the host waits neither for the device nor for a peer.
class Attendance {
 public:
  /// `fixed_gradients` is empty, or has each tensor's array, without data for a frozen one.
  Attendance(Rank& rank, std::optional<Team> world, const std::vector<Array>& fixed_gradients);

  /// Null where this rank has no gradient of the tensor.
  void note(int tensor, const void* gradient);
  /// Sends what has changed, which in a steady step is nothing.
  void flush();
  /// Takes this rank's count. With `looks`, a fixed gradient that is not all zeros counts even if it was not noted.
  void count(bool looks);
  /// Joins all ranks' counts, and returns where they are.
  const float* share();

 private:
  Rank& rank_;
  std::vector<const void*> gradients_;
  std::vector<int> changed_runs_;  ///< Each is the first tensor of one launch.
  float* noted_;
  float* counts_;
  kernels::Launch take_noted_;
  Launches look_and_add_noted_;
  std::optional<PreparedExchange> sum_;
};

}  // namespace stepcast::executor
