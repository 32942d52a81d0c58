#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "sim/base/collective_op.hpp"
#include "sim/base/errors.hpp"

namespace stepcast {

/// nccl-tests' ratio of bus bandwidth to algorithm bandwidth: what each link of a ring carries per byte.
constexpr double bus_factor(CollectiveOp op, int ranks) {
  if (op == CollectiveOp::broadcast || op == CollectiveOp::sendrecv) return 1;
  return (op == CollectiveOp::all_reduce ? 2.0 : 1.0) * (ranks - 1) / ranks;
}

struct MeasuredTime {
  std::int64_t bytes = 0;
  double time_us = 0;
};

/// The measured times of one collective over a range of sizes: one table of nccl-tests.
struct MeasuredSweep {
  Origin origin;
  std::optional<CollectiveOp> op;  ///< Empty where the log does not tell, or runs one that is not modelled.
  int ranks = 0;                   ///< 0 where the log does not tell.
  int nodes = 0;                   ///< The same.
  std::string gpu;                 ///< As the driver names it, or empty.
  std::vector<MeasuredTime> rows;
};

}  // namespace stepcast
