#include <algorithm>
#include <set>

#include "sim/base/units.hpp"
#include "sim/model/tensors.hpp"
#include "sim/plan/optimizers/model_parallel_sync.hpp"
#include "tuner/axis.hpp"

namespace stepcast {
namespace {

/// More buckets than this are all latency, and slow to plan.
constexpr std::int64_t most_buckets = 1024;
constexpr std::int64_t apex_alignment_bytes = 128;

/// The trained elements on a rank of the first stage, each tensor aligned.
struct Sizes {
  std::int64_t total = 0;
  std::int64_t layer = 0;  ///< What an ordinary layer's own buckets hold; 0 where there are no layers.
};

Sizes sizes_of(const Job& job, std::int64_t alignment) {
  const std::vector<Tensor> tensors = stage_tensors(job, 0);
  const bool fp8_layers = std::ranges::any_of(tensors, &Tensor::fp8);
  Sizes sizes;
  for (const Tensor& tensor : tensors) {
    const std::int64_t elements = tensor.frozen ? 0 : round_up(tensor.elements, alignment);
    sizes.total += elements;
    if (tensor.layer == 0 && !is_shared(tensor) && tensor.fp8 == fp8_layers) sizes.layer += elements;
  }
  return sizes;
}

/// Those from `least` up to the first that holds `whole`.
std::vector<Value> useful(const std::set<std::int64_t>& sizes, std::int64_t least, std::int64_t whole) {
  std::vector<Value> values;
  for (const std::int64_t size : sizes) {
    if (size >= least) values.emplace_back(size);
    if (size >= whole && !values.empty()) break;
  }
  return values;
}

}  // namespace

std::vector<Value> bucket_caps_mb(const Job& job) {
  const std::int64_t width = bytes_of(job.optimizer.adam.grad_sync_dtype);
  const std::int64_t alignment = apex_alignment_bytes / width;
  const Sizes sizes = sizes_of(job, alignment);
  // Apex rounds each shard down, so a bucket needs whole aligned shards.
  const auto cap_for = [&](std::int64_t elements, std::int64_t buckets) {
    const std::int64_t bucket = round_up(ceil_div(elements, buckets), alignment * job.replica_count());
    return std::max<std::int64_t>(1, ceil_div(bucket * width, mebibyte));
  };
  std::set<std::int64_t> caps{1, 2, 5, 10, 25, 50, 100, 200, 400, 800, 1600};
  const bool per_layer = job.optimizer.kind == OptimizerKind::nemo_adam && sizes.layer > 0;
  if (per_layer) {
    for (const int buckets : {1, 2, 3, 4, 5, 6, 8, 12, 16, 32}) caps.insert(cap_for(sizes.layer, buckets));
    for (const int layers : {2, 4}) caps.insert(cap_for(layers * sizes.layer, 1));
  } else {
    for (const int buckets : {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64}) caps.insert(cap_for(sizes.total, buckets));
  }
  return useful(caps, cap_for(sizes.total, most_buckets), cap_for(per_layer ? 4 * sizes.layer : sizes.total, 1));
}

std::int64_t counted_bucket_size(const Job& job) {
  return std::max<std::int64_t>(1, sizes_of(job, 1).total / job.optimizer.megatron.num_buckets);
}

std::vector<Value> bucket_sizes(const Job& job) {
  const Sizes sizes = sizes_of(job, 1);
  std::set<std::int64_t> elements{std::max<std::int64_t>(1, sizes.total)};
  for (const std::int64_t decade : {100'000, 1'000'000, 10'000'000, 100'000'000}) {
    for (const std::int64_t tenths : {10, 25, 40, 60}) elements.insert(decade * tenths / 10);
  }
  elements.insert({1'000'000'000, 2'500'000'000});
  if (sizes.layer > 0) elements.insert({sizes.layer / 2, sizes.layer, 2 * sizes.layer, 4 * sizes.layer});
  return useful(elements, std::max<std::int64_t>(1, sizes.total / most_buckets), sizes.total);
}

}  // namespace stepcast
