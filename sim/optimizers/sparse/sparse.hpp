#pragma once

#include <string_view>

#include "sim/plan/builder/buckets.hpp"
#include "sim/plan/sparse/expectation.hpp"

namespace stepcast {

void plan_sparse(ProgramBuilder& builder);

/// Merges the trained tensors into groups, and allocates the partition and every buffer.
SparseLayout lay_out_sparse(ProgramBuilder& builder, Buckets& buckets);

/// What one variant of the step does to every group.
struct SparseStep {
  bool dense = false;
  double density = 1;
  bool exact = false;
  bool repartitions = false;
};

/// Issues one group's reduction on the stream of `ranks`. Each operation is named after its phase.
void reduce_group(ProgramBuilder& builder, const SparseLayout& layout, const ProcessGroup& ranks,
                  const SparseStep& step, int group);

/// What a stage costs: our own kernels under the `native` profile, and otherwise PyTorch's operations.
Work sparse_work(const SparseLayout& layout, const SparseAction& action, const ExpectedCounts& counts,
                 const Training& training);

/// A copy between the device and pageable host memory, or NumPy's pass over so many bytes.
Work staging_work(double bytes);

/// What the prediction of a finished sparse program assumes and leaves out, and the upstream defects that it would
/// meet.
void add_sparse_notes(ProgramBuilder& builder);

}  // namespace stepcast
