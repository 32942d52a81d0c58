#pragma once

#include <cstdint>

namespace stepcast::kernels {

// What stays on the device from step to step, so that no step waits for the host.

/// The verdict on the latest step. As zeros it reads "skipped".
struct Control {
  std::int32_t taken = 0;
  std::int32_t first_update = 0;
  float gradient_multiplier = 0;  ///< The clip factor over the loss scale.
};

struct Counters {
  std::int64_t steps = 0;  ///< Skipped ones too.
  std::int64_t updates = 0;
  float loss_scale = 1;
  std::int32_t clean_steps = 0;  ///< Since the loss scale last changed.
  float gradient_norm = 0;       ///< Of the latest step: unscaled, before clipping.
  std::int32_t skipped = 0;      ///< Whether the latest step was.
};

/// The hyperparameters that a group of tensors shares.
struct Group {
  float lr = 0;
  float beta1 = 0;
  float beta2 = 0;
  float gradient_share = 0;  ///< Of the first moment: 1 - beta1, or 1 without gradient averaging.
  float square_share = 0;    ///< 1 - beta2, rounded only after the subtraction.
  float eps = 0;
  float decay_factor = 1;  ///< Multiplies each tensor's weight decay, so that one write can change them all.
  float correction1 = 1;   ///< 1 / (1 - beta1^updates), or 1 without bias correction.
  float correction2 = 1;
  bool corrects_bias = true;
  bool decouples_decay = true;
  bool always_trusts = false;  ///< LAMB's trust ratio applies also without weight decay.
  double exact_beta1 = 0;
  double exact_beta2 = 0;
};

/// What sets one tensor apart from its group.
struct TensorState {
  const void* gradient = nullptr;  ///< Where it lies in this step, for a caller whose gradients move. 16-byte aligned.
  const Group* group = nullptr;
  std::int64_t missed_updates = 0;  ///< Those for which no rank had a gradient of it.
  float correction1 = 1;            ///< As the group's, after its own number of updates.
  float correction2 = 1;
  bool sits_out = false;  ///< The present update leaves it alone.
};

}  // namespace stepcast::kernels
