#pragma once

#include <array>

#include "sim/cost/collective_cost.hpp"

namespace stepcast {

/// What NCCL_ALGO and NCCL_PROTO leave. Both take NCCL's syntax: "Ring,Tree", "^LL128", "ring;allreduce:tree".
class NcclFilter {
 public:
  /// Throws InputError on a name that NCCL does not know.
  explicit NcclFilter(const Environment& env);

  bool allows(CollectiveOp op, Algorithm algorithm) const;
  bool allows(CollectiveOp op, Protocol protocol) const;

  static constexpr std::size_t op_count = static_cast<std::size_t>(CollectiveOp::broadcast) + 1;
  /// One bit for each algorithm or protocol, by operation.
  using Masks = std::array<unsigned, op_count>;

 private:
  Masks algorithms_;
  Masks protocols_;
};

/// Throws the InputError for a `call` that NCCL_ALGO and NCCL_PROTO leave no way to run.
[[noreturn]] void reject_empty_choice(const Environment& env, CollectiveOp op, std::string_view call);

/// Frameworks broadcast while they start, whatever their steps do. Throws InputError where NCCL cannot.
void require_start_up_collectives(const Environment& env);

}  // namespace stepcast
