#pragma once

#include "sim/plan/builder/builder.hpp"

namespace stepcast {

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

}  // namespace stepcast
