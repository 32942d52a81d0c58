#pragma once

#include <optional>
#include <vector>

#include "sim/plan/builder/builder.hpp"

namespace stepcast {

enum class ShardingStrategy { full, grad, hybrid };

struct FsdpOptions {
  DType grad_sync_dtype = DType::fp32;
  ShardingStrategy sharding_strategy = ShardingStrategy::full;
};

/// Tensors that are gathered and reduced together: a piece of the program's partition 0.
struct FsdpUnit {
  Extent extent;
  int tensor_count = 0;
  bool resident = false;  ///< Its gathered weights stay through the backward pass.
  View weights;           ///< Units that are not resident take turns in two slots.
};

struct FsdpLayout {
  std::vector<FsdpUnit> units;  ///< In forward order: first the root, which holds what lies outside the layers.
  bool has_root = false;
  std::vector<int> unit_of;  ///< For each tensor; -1 for one that is not sharded.
  /// The partition of the tensors that tensor parallelism replicates, which are not sharded.
  std::optional<int> replicated;
  std::int64_t largest_unit = 0;
};

FsdpLayout lay_out_fsdp(ProgramBuilder& builder);
void plan_fsdp(ProgramBuilder& builder);

}  // namespace stepcast
