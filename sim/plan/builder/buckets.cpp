#include "sim/plan/builder/buckets.hpp"

#include <algorithm>
#include <utility>

namespace stepcast {

ReductionStart scheduled_reduction_start(const ProgramBuilder& builder) {
  if (builder.job().parallel.vpp > 1) return ReductionStart::aligned;
  return builder.program().stage == 0 ? ReductionStart::at_once : ReductionStart::after_schedule;
}

ReadyBuckets::ReadyBuckets(const Buckets& buckets, ReductionStart start, int stage)
    : buckets_(buckets), start_(start), stage_(stage), missing_(buckets.list.size()) {
  for (const BucketSpan span : buckets.awaiting) {
    for (int bucket = span.begin; bucket < span.end; ++bucket) ++missing_[bucket];
  }
}

void ReadyBuckets::gradient_ready(int tensor) {
  const BucketSpan span = buckets_.awaiting[tensor];
  for (int bucket = span.begin; bucket < span.end; ++bucket) {
    if (--missing_[bucket] == 0) full_.push_back({bucket, backward_passes_done_});
  }
}

void ReadyBuckets::pass_done(const Pass& pass) { backward_passes_done_ += pass.backward ? 1 : 0; }

std::vector<int> ReadyBuckets::take(int multiple) {
  if (start_ == ReductionStart::after_schedule) return {};
  const auto may_start = [this](const Full& full) {
    return start_ == ReductionStart::at_once || full.backward_pass + stage_ < backward_passes_done_;
  };
  const auto count = (std::ranges::partition_point(full_, may_start) - full_.begin()) / multiple * multiple;
  std::vector<int> taken;
  for (std::ptrdiff_t index = 0; index < count; ++index) {
    taken.push_back(full_[index].bucket);
    missing_[full_[index].bucket] = -1;
  }
  full_.erase(full_.begin(), full_.begin() + count);
  return taken;
}

std::vector<int> ReadyBuckets::take_rest() {
  std::vector<int> rest;
  for (int bucket = 0; bucket < buckets_.size(); ++bucket) {
    if (std::exchange(missing_[bucket], -1) >= 0) rest.push_back(bucket);
  }
  full_.clear();
  return rest;
}

AlignedGathers::AlignedGathers(const ProgramBuilder& builder)
    : stages_(builder.job().parallel.pp), chunks_(builder.job().parallel.vpp), slot_(builder.program().stage) {}

std::vector<int> AlignedGathers::first_chunks() const { return chunks_ > 1 ? std::vector{0, 1} : std::vector<int>{}; }

std::vector<int> AlignedGathers::chunks_before(const Pass& pass) {
  if (pass.backward || chunks_ == 1) return {};
  const int slot = slot_++;
  if (!std::exchange(started_, true)) return {};
  if (slot % stages_ == 0 && slot / stages_ + 1 < chunks_) return {slot / stages_ + 1};
  return {};
}

}  // namespace stepcast
