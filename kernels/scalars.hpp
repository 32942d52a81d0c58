#pragma once

#include "kernels/copies.hpp"

namespace stepcast::kernels {

// The kernels that one thread runs, and Combine's arithmetic.

STEPCAST_INLINE float root_of_sum(const float* squares, int count) {
  double sum = 0;
  for (int index = 0; index < count; ++index) sum += squares[index];
  return sqrtf(static_cast<float>(sum));
}

STEPCAST_INLINE void run_once(const ClipFactor& kernel) {
  const float norm = root_of_sum(kernel.squares, kernel.square_count);
  const float ratio = kernel.counters->loss_scale * kernel.max_norm / (norm + 1e-6F);
  const float factor = kernel.max_norm > 0 && ratio < 1 ? ratio : 1;
  const Type type = kernel.multiplier.type;
  if (kernel.multiplier.address != nullptr) {
    Lanes<1>::all(rounded(factor, type) / kernel.divisor).store(type, kernel.multiplier.address, 0);
  }
  if (kernel.verdict == nullptr) return;
  kernel.verdict[0] = is_finite(norm) ? 1 : 0;
  kernel.verdict[1] = is_finite(norm) ? 0 : 1;
}

/// Halves the loss scale after an overflow, and doubles it after a window without one.
STEPCAST_INLINE void adapt_loss_scale(Counters& counters, int window) {
  if (counters.skipped == 0 && ++counters.clean_steps < window) return;
  const float next = counters.loss_scale * (counters.skipped != 0 ? 0.5F : 2.0F);
  if (next >= 1 && is_finite(next)) counters.loss_scale = next;
  counters.clean_steps = 0;
}

STEPCAST_INLINE float bias_correction(const Group& group, double beta, std::int64_t updates) {
  return group.corrects_bias ? static_cast<float>(1 / (1 - pow(beta, static_cast<double>(updates)))) : 1;
}

STEPCAST_INLINE void prepare(Group& group, std::int64_t updates) {
  group.correction1 = bias_correction(group, group.exact_beta1, updates);
  group.correction2 = bias_correction(group, group.exact_beta2, updates);
}

STEPCAST_INLINE float divisor_of(const BeginUpdate& kernel) {
  return kernel.unscaled_terms != 0 ? kernel.unscaled_terms : kernel.counters->loss_scale;
}

STEPCAST_INLINE bool overflowed(const BeginUpdate& kernel) {
  return kernel.overflow != nullptr && *kernel.overflow != 0;
}

STEPCAST_INLINE void run_once(const MeasureNorm& kernel) {
  const BeginUpdate& decision = kernel.decision;
  *kernel.norm =
      overflowed(decision) ? NAN : root_of_sum(decision.squares, decision.square_count) / divisor_of(decision);
}

STEPCAST_INLINE void run_once(const BeginUpdate& kernel) {
  Counters& counters = *kernel.counters;
  const float divisor = divisor_of(kernel);
  const float factor = kernel.factor != nullptr ? *kernel.factor : 1;
  const float norm = root_of_sum(kernel.squares, kernel.square_count) / divisor;
  const bool taken = is_finite(norm) && is_finite(factor) && !overflowed(kernel);
  const float ratio = kernel.max_norm / (norm + kernel.norm_epsilon);
  const float clip = kernel.max_norm > 0 && ratio < 1 ? ratio : 1;

  counters.steps += 1;
  counters.updates += taken ? 1 : 0;
  counters.gradient_norm = norm;
  counters.skipped = taken ? 0 : 1;
  kernel.control->taken = taken ? 1 : 0;
  kernel.control->first_update = counters.updates == 1 ? 1 : 0;
  kernel.control->gradient_multiplier = clip * factor * value_or_one(kernel.multiplier) / divisor;
  for (int index = 0; taken && index < kernel.group_count; ++index) prepare(kernel.groups[index], counters.updates);
  if (kernel.loss_scale_window > 0) adapt_loss_scale(counters, kernel.loss_scale_window);
}

/// Follows BeginUpdate's `run_once`, for each tensor and in any order.
STEPCAST_INLINE void prepare_tensor(const BeginUpdate& kernel, int index) {
  if (kernel.control->taken == 0) return;
  TensorState& tensor = kernel.tensors[index];
  const Group& group = *tensor.group;
  const std::int64_t updates = kernel.counters->updates - tensor.missed_updates;
  tensor.sits_out =
      kernel.attendance != nullptr && kernel.attendance[index] == 0 && (!kernel.has_residuals || updates <= 1);
  if (tensor.sits_out) {
    ++tensor.missed_updates;
    return;
  }
  const bool is_behind = tensor.missed_updates > 0;
  tensor.correction1 = is_behind ? bias_correction(group, group.exact_beta1, updates) : group.correction1;
  tensor.correction2 = is_behind ? bias_correction(group, group.exact_beta2, updates) : group.correction2;
}

STEPCAST_INLINE void run_once(const Assign& kernel) {
  *kernel.target = kernel.source != nullptr ? *kernel.source : kernel.value;
}

STEPCAST_INLINE void run_once(const AssignGroup& kernel) { *kernel.target = kernel.value; }

STEPCAST_INLINE void run_once(const AssignGradients& kernel) {
  for (int index = 0; index < kernel.count; ++index) {
    kernel.tensors[index].gradient = kernel.addresses[index];
    kernel.attendance[index] = kernel.addresses[index] != nullptr ? 1 : 0;
  }
}

STEPCAST_INLINE double joined(const Combine& kernel, double total, double other) {
  return kernel.rule == Combine::Rule::sum ? total + other : other > total ? other : total;
}

/// One thread's share of a result, which is counted through all slots.
STEPCAST_INLINE double share_of_result(const Combine& kernel, int result, int thread, int threads) {
  const int slot = result / kernel.width;
  const int end = kernel.slot_starts[slot + 1];
  const float* partials = kernel.partials + result % kernel.width;
  double total = 0;
  for (int tile = kernel.slot_starts[slot] + thread; tile < end; tile += threads) {
    total = joined(kernel, total, partials[std::int64_t{tile} * kernel.width]);
  }
  return total;
}

/// The power of two that lets a weight of this largest magnitude at least double before it saturates.
STEPCAST_INLINE float fp8_scale_for(float amax) {
  const float scale = float_of(bits_of(largest_e4m3 / 2 / amax) & 0x7f800000);
  return scale > 0 && is_finite(scale) ? scale : 1;
}

STEPCAST_INLINE void store_result(const Combine& kernel, int result, double total) {
  float value = static_cast<float>(total) / kernel.divisor;
  if (kernel.rule == Combine::Rule::fp8_scale) value = fp8_scale_for(value);
  float& stored = kernel.results[result];
  stored = kernel.rule == Combine::Rule::largest_so_far ? joined<true>(stored, value) : value;
}

}  // namespace stepcast::kernels
