#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "executor/state/host_copy.hpp"
#include "executor/state/safetensors.hpp"
#include "executor/state/shares.hpp"
#include "executor/step/runner.hpp"

namespace stepcast::executor {

/// Of the order of a transformer's gradients, and finite in fp16 at a loss scale of 2^16 summed over 256 ranks.
inline constexpr float seeded_gradient_amplitude = 0x1p-9F;

/// In a file of gradients.
std::string gradient_name(std::int64_t step, int rank, const Tensor& tensor);

/// Ranks with the same number get the same gradient: they hold the same values and see the same data, and the plan
/// does not sum theirs.
int gradient_source(const Plan& plan, const Tensor& tensor, int rank);

/// What a rank draws a tensor's gradients from.
std::uint64_t seeded_gradient_key(const Plan& plan, int rank, std::uint64_t seed, const Tensor& tensor,
                                  const Share& share);

/// Stands in for the backward pass. A step's whole gradient arrives with its last micro-batch, times the loss scale
/// and rounded to the model's type.
class Gradients {
 public:
  /// Without a `file` they are drawn on the device, from the seed, the step, the tensor and the rank.
  Gradients(Rank& rank, DType model_type, std::uint64_t seed, std::optional<TensorFile> file = std::nullopt);

  /// Whether `write` only queues work, so that a graph can hold it.
  bool stay_on_device() const { return !file_; }
  void write(const Mark& mark, std::int64_t step);

 private:
  void write_from_file(int tensor, const std::string& name);

  Rank& rank_;
  kernels::Type model_type_;
  std::optional<TensorFile> file_;
  HostCopy copy_;
  // One for each tensor.
  std::vector<kernels::Launch> zeroings_;
  std::vector<kernels::Launch> draws_;
};

/// The largest finite magnitude among a rank's gradients, in all steps of the file.
float largest_gradient(Rank& rank, TensorFile& file);

/// Throws an InputError unless the file serves every rank for so many steps from `first_step`. A single tensor that
/// it lacks is a missing gradient and counts as zeros; returns a warning if there are any.
std::optional<std::string> require_gradients(const Plan& plan, const TensorFile& file, std::int64_t first_step,
                                             std::int64_t steps);

}  // namespace stepcast::executor
