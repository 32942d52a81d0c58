#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "sim/formats/traced_run.hpp"
#include "sim/job/job.hpp"

namespace stepcast {

/// One micro-batch's forward and backward pass as a trace shows them: the kernels, the host's stalls between them and
/// the model's own traffic, without the optimizer and without the waiting for its traffic.
struct TracedPasses {
  /// A tensor, or a bucket of them.
  struct Gradient {
    std::int64_t elements = 0;
    double backward_us = 0;  ///< Since the one before it.
  };

  int rank = 0;
  int micro_batches = 1;
  double forward_us = 0;
  double backward_us = 0;
  std::vector<Gradient> gradients;  ///< In the order in which they became ready. Empty where the trace has no sizes.
  bool are_buckets = false;
  // The part of each pass's time in which its kernels ran beside the optimizer's traffic.
  double forward_overlap_share = 0;
  double backward_overlap_share = 0;
  double held_sm_share = 0;                      ///< The part of the SMs that this traffic held, or 0 if unknown.
  std::optional<std::int64_t> activation_bytes;  ///< At their peak, where memory was profiled.
};

/// Those of the rank that takes longest over them. Throws InputError where no kernel is known to be a backward one.
TracedPasses traced_passes(const TracedRun& run);

/// A model made of the trace's own gradients, of which there must be some. Buckets are cut into equal tensors.
std::vector<ListedTensor> traced_tensors(const TracedPasses& passes);

/// Shares the passes' times out among a model's tensors, in place of their kernels: as the trace's gradients became
/// ready if they are this model's, or else in proportion to the times that the tensors state, or else to their sizes.
std::vector<ListedTensor> with_traced_times(std::vector<ListedTensor> tensors, const TracedPasses& passes);

}  // namespace stepcast
