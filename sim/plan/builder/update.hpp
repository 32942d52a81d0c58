#pragma once

#include <optional>

#include "sim/plan/builder/builder.hpp"

namespace stepcast {

// The stages of an update that the optimizers share.

/// On `stream`: the sum of the squares of all reduced gradients, in one fp32 that is the same on every rank. Without
/// model parallelism one shard group holds every gradient once, so `shard_group`, if given, spares the world a call.
Range sum_gradient_squares(ProgramBuilder& builder, StreamId stream, const std::optional<ProcessGroup>& shard_group);

/// On the main stream: decides whether to step and how to clip. `upstream_launches` counts the framework's kernels.
void begin_update(ProgramBuilder& builder, const BeginUpdate& decision, int upstream_launches);

Range allocate_update_control(ProgramBuilder& builder);

/// After the update of FP8 weights: the largest magnitude of each, over its owners.
void reduce_fp8_amaxes(ProgramBuilder& builder, const Partition& partition, const ProcessGroup& owners);

}  // namespace stepcast
