#pragma once

#include <functional>
#include <optional>

#include "sim/plan/builder/builder.hpp"

/// The parts of a step that the optimizers share.
namespace stepcast {

/// Where an optimizer acts within the forward and backward passes. Any hook may be empty.
struct ScheduleHooks {
  std::function<void(int tensor)> before_weight;   ///< At its first use in the step.
  std::function<void(int tensor)> after_gradient;  ///< Once it is final.
  std::function<void(const Pass&)> before_pass;
  std::function<void(const Pass&)> after_pass;
  bool every_micro_batch = false;  ///< Calls the first two at every mark instead.
};

/// Issues the stage's whole schedule, cut only where a hook adds operations.
void issue_schedule(ProgramBuilder& builder, const ScheduleHooks& hooks);

/// Whether a gradient is complete only after `sum_shared_gradients`.
inline bool is_shared(const Tensor& tensor) { return tensor.sequence_parallel || tensor.tied_across_stages; }

/// On the main stream: sums the sequence-parallel gradients over the tensor-parallel group, and then the two copies of
/// a tied embedding's gradient.
void sum_shared_gradients(ProgramBuilder& builder);

/// On the main stream: sums over the tensor and pipeline ranks that together hold one copy of the model.
void sum_over_model_ranks(ProgramBuilder& builder, Range squares);

/// After the work of `stream`, which then waits for it: sums over the ranks among which each tensor is split.
void sum_over_tensor_ranks(ProgramBuilder& builder, StreamId stream, const Label& label, Range values);

/// NeMo logs the loss on rank 0, which the last stage sends it to.
void send_loss_to_first_stage(ProgramBuilder& builder);

/// On `stream`: the sum of the squares of all reduced gradients, in one fp32 that is the same on every rank. Without
/// model parallelism one shard group holds every gradient once, so `shard_group`, if given, spares the world a call.
Range sum_gradient_squares(ProgramBuilder& builder, StreamId stream, const std::optional<ProcessGroup>& shard_group);

/// On the main stream: decides whether to step and how to clip. `upstream_launches` counts the framework's kernels.
void begin_update(ProgramBuilder& builder, const BeginUpdate& decision, int upstream_launches);

Range allocate_update_control(ProgramBuilder& builder);

/// After the update of FP8 weights: the largest magnitude of each, over its owners.
void reduce_fp8_amaxes(ProgramBuilder& builder, const Partition& partition, const ProcessGroup& owners);

}  // namespace stepcast
