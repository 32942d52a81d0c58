#pragma once

#include <vector>

#include "sim/optimizers/adam/layout.hpp"

namespace stepcast {

/// The weight gathers of today's Apex Adam. One group of buckets is in flight at a time, in forward order, which is
/// descending.
class ApexGathers {
 public:
  ApexGathers(ProgramBuilder& builder, ApexLayout& layout, const ProcessGroup& owners);

  /// The buckets that the forward pass needs first: those of the tensor placed last.
  BucketSpan first_group() const;

  /// Begins a step with the first group in flight, as `start_first_group` leaves it at the end of the previous one.
  void resume_first_group();
  void start_first_group();
  /// Makes a weight ready on the main stream, and prefetches the next group unless one is in flight.
  void before_weight(int tensor);
  void start_chunk(int chunk);
  /// Gathers whatever is still sharded, and waits for it.
  void finish_all();

 private:
  enum class Status { sharded, in_flight, ready };

  std::vector<int> sharded_in(BucketSpan span) const;
  void start(const std::vector<int>& buckets, EventId done);
  void start(const std::vector<int>& buckets);
  bool start_next_group();
  void finish();

  ProgramBuilder& builder_;
  ApexLayout& layout_;
  ProcessGroup owners_;
  std::vector<Status> status_;
  int highest_sharded_;  ///< No bucket above it is sharded.
  std::vector<int> in_flight_;
  EventId in_flight_done_ = 0;
  EventId first_group_done_;
};

}  // namespace stepcast
