#include "sim/optimizers/adam/gathers.hpp"

#include <algorithm>
#include <functional>

namespace stepcast {

ApexGathers::ApexGathers(ProgramBuilder& builder, ApexLayout& layout, const ProcessGroup& owners)
    : builder_(builder),
      layout_(layout),
      owners_(owners),
      status_(layout.buckets().size(), Status::sharded),
      highest_sharded_(layout.buckets().size() - 1),
      first_group_done_(builder.new_event()) {}

BucketSpan ApexGathers::first_group() const {
  return layout_.buckets().holding[layout_.last_tensor_in(layout_.buckets().size() - 1)];
}

std::vector<int> ApexGathers::sharded_in(BucketSpan span) const {
  std::vector<int> sharded;
  for (int bucket = span.end - 1; bucket >= span.begin; --bucket) {
    if (status_[bucket] == Status::sharded) sharded.push_back(bucket);
  }
  return sharded;
}

void ApexGathers::resume_first_group() {
  in_flight_ = sharded_in(first_group());
  in_flight_done_ = first_group_done_;
  for (const int bucket : in_flight_) {
    status_[bucket] = Status::in_flight;
    // All slots are free here and at the step's end, so this takes the ones that the real call fills.
    layout_.gather_call(bucket, owners_);
  }
}

void ApexGathers::start_first_group() {
  std::ranges::fill(status_, Status::sharded);
  start(sharded_in(first_group()), first_group_done_);
}

void ApexGathers::start(const std::vector<int>& buckets) {
  if (!buckets.empty()) start(buckets, builder_.new_event());
}

void ApexGathers::start(const std::vector<int>& buckets, EventId done) {
  finish();
  in_flight_ = buckets;
  in_flight_done_ = done;
  for (const int bucket : buckets) status_[bucket] = Status::in_flight;
  if (!layout_.weights_aliased() || owners_.shape.size > 1) {
    builder_.upstream_host_work(HostTask::visit_bucket, static_cast<int>(buckets.size()));
  }
  if (owners_.shape.size == 1) return;
  builder_.follow(owners_.stream, main_stream);
  for (std::size_t index = 0; index < buckets.size(); ++index) {
    Collective call = layout_.gather_call(buckets[index], owners_);
    call.grouped_with_next = index + 1 < buckets.size();
    builder_.collective({"weights", owners_.stream, buckets[index], Purpose::weight_gather}, call);
  }
  builder_.record(owners_.stream, done);
}

bool ApexGathers::start_next_group() {
  while (highest_sharded_ >= 0 && status_[highest_sharded_] != Status::sharded) --highest_sharded_;
  if (highest_sharded_ < 0) return false;
  start(sharded_in(layout_.buckets().holding[layout_.last_tensor_in(highest_sharded_)]));
  return true;
}

void ApexGathers::finish() {
  if (in_flight_.empty()) return;
  if (owners_.shape.size > 1) builder_.wait(main_stream, in_flight_done_);
  for (const int bucket : in_flight_) {
    status_[bucket] = Status::ready;
    layout_.unpack(bucket, main_stream);
  }
  in_flight_.clear();
}

void ApexGathers::before_weight(int tensor) {
  const BucketSpan span = layout_.buckets().holding[tensor];
  if (span.begin == span.end) return;
  builder_.upstream_hook(HostTask::weight_hook);
  if (std::any_of(status_.begin() + span.begin, status_.begin() + span.end,
                  [](Status status) { return status != Status::ready; })) {
    start(sharded_in(span));
    finish();
  }
  if (in_flight_.empty()) start_next_group();
}

void ApexGathers::start_chunk(int chunk) {
  std::vector<int> buckets;
  for (std::size_t tensor = 0; tensor < builder_.tensors().size(); ++tensor) {
    if (builder_.tensors()[tensor].chunk != chunk) continue;
    for (const int bucket : sharded_in(layout_.buckets().holding[tensor])) buckets.push_back(bucket);
  }
  std::ranges::sort(buckets, std::greater{});
  buckets.erase(std::unique(buckets.begin(), buckets.end()), buckets.end());
  start(buckets);
}

void ApexGathers::finish_all() {
  if (layout_.weights_aliased()) start(sharded_in({0, layout_.buckets().size()}));
  while (start_next_group()) {
  }
  finish();
}

}  // namespace stepcast
