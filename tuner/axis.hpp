#pragma once

#include <functional>
#include <string>
#include <vector>

#include "sim/base/value.hpp"
#include "sim/cluster/cluster.hpp"
#include "sim/job/job.hpp"

namespace stepcast {

/// How much of a step a setting reaches, and so what candidates that differ in it can share.
enum class Reach {
  optimizer,    ///< They share the forward and backward part, and its prices.
  environment,  ///< They share that part, but not its prices.
  workload,     ///< They share nothing.
};

/// One key that the tuner may change.
struct Axis {
  std::string key;
  std::vector<Value> values;  ///< Ascending, where they have an order.
  Reach reach = Reach::optimizer;
  bool changes_shards = false;  ///< A checkpoint's shard layout depends on it.
  /// Whether the framework reads the key under a job's other settings. Empty where it always does.
  std::function<bool(const Job&)> is_read;
  /// What the user's value amounts to, where that is a 0 that stands for a default.
  Value in_force;
  std::string replaces;  ///< A rival key, which is unset once this one changes.
};

/// The settings of the job's optimizer, and of NCCL, that leave the arithmetic alone.
std::vector<Axis> optimizer_axes(const Job& job, const Cluster& cluster);
/// The types in which gradients and weights travel, and sparse schemes.
std::vector<Axis> arithmetic_axes(const Job& job);
/// The parallel layout, the micro-batch and recomputation.
std::vector<Axis> layout_axes(const Job& job, const Cluster& cluster);

/// Round sizes for `bucket_cap_mb`, and those that fit a layer or the whole model with least padding.
std::vector<Value> bucket_caps_mb(const Job& job);
/// The same for Megatron-core's `bucket_size`, in elements.
std::vector<Value> bucket_sizes(const Job& job);
/// The elements in a bucket where `num_buckets` is set.
std::int64_t counted_bucket_size(const Job& job);

/// The divisors of `number` that `keep` accepts, ascending.
std::vector<Value> divisors_of(std::int64_t number, const std::function<bool(std::int64_t)>& keep);

}  // namespace stepcast
