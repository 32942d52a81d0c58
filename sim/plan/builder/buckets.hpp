#pragma once

#include <vector>

#include "sim/plan/builder/builder.hpp"

namespace stepcast {

struct Bucket {
  int partition = 0;
  Extent extent;
};

/// The buckets from `begin` up to `end`.
struct BucketSpan {
  int begin = 0;
  int end = 0;
};

/// The pieces of all partitions, in the order in which the optimizer made them.
struct Buckets {
  std::vector<Bucket> list;
  std::vector<BucketSpan> holding;   ///< For each tensor, the buckets that it lies in.
  std::vector<BucketSpan> awaiting;  ///< For each tensor, the buckets that wait for its gradient.

  explicit Buckets(std::size_t tensor_count) : holding(tensor_count), awaiting(tensor_count) {}
  int size() const { return static_cast<int>(list.size()); }
};

/// When a full bucket's reduction may start.
enum class ReductionStart {
  at_once,
  aligned,  ///< Stage r waits r backward passes, so that all stages of an interleaved pipeline reduce together.
  after_schedule,
};

/// The rule of a pipeline schedule that decides itself when gradients are reduced.
ReductionStart scheduled_reduction_start(const ProgramBuilder& builder);

/// Follows the last backward passes, and hands out each bucket once: when it is full and may start.
class ReadyBuckets {
 public:
  ReadyBuckets(const Buckets& buckets, ReductionStart start, int stage);

  void gradient_ready(int tensor);
  void pass_done(const Pass& pass);
  /// Those that may start now, in whole multiples of `multiple`.
  std::vector<int> take(int multiple = 1);
  /// All others, full or not, ascending.
  std::vector<int> take_rest();

 private:
  struct Full {
    int bucket;
    int backward_pass;
  };

  const Buckets& buckets_;
  ReductionStart start_;
  int stage_;
  int backward_passes_done_ = 0;
  std::vector<int> missing_;  ///< Gradients that each bucket still waits for; -1 once it is handed out.
  std::vector<Full> full_;
};

/// Tells which chunks' weights an interleaved schedule starts to gather before each forward pass.
class AlignedGathers {
 public:
  explicit AlignedGathers(const ProgramBuilder& builder);
  /// Those that start with the schedule, before the stage has received anything.
  std::vector<int> first_chunks() const;
  std::vector<int> chunks_before(const Pass& pass);

 private:
  int stages_;
  int chunks_;
  int slot_;  ///< The number of the next forward pass plus the stage's: the same moment on every stage.
  bool started_ = false;
};

}  // namespace stepcast
