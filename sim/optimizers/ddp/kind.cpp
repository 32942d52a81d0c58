#include <algorithm>
#include "sim/base/units.hpp"
#include "sim/job/defaults.hpp"
#include "sim/job/options.hpp"
#include "sim/optimizers/megatron/megatron.hpp"
#include "sim/plan/builder/storage.hpp"

namespace stepcast {
namespace {

constexpr std::int64_t first_bucket_bytes = mebibyte;

struct DdpOptions : BucketOptions {
  int num_buckets = 0;  ///< If set, a bucket is this share of a stage's weights.
};
using O = DdpOptions;

const O& options_of(const Job& job) { return job.optimizer.as<O>(); }

std::vector<JobKey> own_keys() {
  std::vector<JobKey> keys = joined(bucket_keys(), {num_buckets_key(option<&O::num_buckets>)});
  keys.front().idle = [](const Job& job, int) { return idle_if(!options_of(job).overlap_grad_sync); };
  return keys;
}

/// Megatron-LM's replicated optimizer has the bucket size of its distributed one.
void own_defaults(Job& job, const JobDraft& draft, Notes& /*notes*/) {
  const auto release = job.training.release;
  if (draft.find("optimizer.bucket_cap_mb") || !release || is_nemo(*release)) return;
  const std::int64_t elements = default_megatron_bucket_size(unchecked_data_parallel_size(job) > 0 ? job : Job{});
  O& options = job.optimizer.as<O>();
  options.bucket_cap_mb = static_cast<double>(elements * bytes_of(options.grad_sync_dtype)) / mebibyte;
}

Packing packing(const ProgramBuilder& builder, const FlatBuffer& /*buffer*/) {
  const O& options = options_of(builder.job());
  if (!options.overlap_grad_sync) return {};
  const std::int64_t width = bytes_of(options.grad_sync_dtype);
  const std::int64_t counted = size_from_count(builder, options.num_buckets);
  const std::int64_t size =
      counted > 0 ? counted : ceil_div(static_cast<std::int64_t>(options.bucket_cap_mb * mebibyte), width);
  return {.first_size = std::min(size, first_bucket_bytes / width), .size = size};
}

void plan(ProgramBuilder& builder) {
  const O& options = options_of(builder.job());
  plan_flat_buffers(builder, {.overlap_grad_reduce = options.overlap_grad_sync},
                    lay_out_flat_buffers(builder, trained_tensors(builder), options.grad_sync_dtype, false, packing));
}

std::vector<Axis> axes(const Job& job, int /*gpus_per_node*/) {
  const O& options = options_of(job);
  Axis cap{.key = "optimizer.bucket_cap_mb", .values = bucket_caps_mb(job), .replaces = "optimizer.num_buckets"};
  if (options.num_buckets > 0) {
    cap.in_force =
        ceil_div(counted_bucket_size(job, options.num_buckets) * bytes_of(options.grad_sync_dtype), mebibyte);
  }
  return {std::move(cap), {"optimizer.overlap_grad_sync", off_on()}};
}

/// In a change to a sparse scheme only the reduction changes.
std::vector<Axis> arithmetic_axes(const Job& job) {
  const Axis to_sparse{.key = "optimizer.kind",
                       .values = {sparse_kind().name},
                       .reach = Reach::workload,
                       .changes_shards = true,
                       .implies = {{"optimizer.update", "adam"}}};
  return joined({gradient_type_axis(job.training.model_type()), to_sparse}, sparse_kind().arithmetic_axes(job));
}

std::string describe_buckets(const Job& job) {
  const O& options = options_of(job);
  if (!options.overlap_grad_sync) return "unbounded, since overlap_grad_sync is off";
  if (options.num_buckets > 0) return share_of_weights(options.num_buckets);
  return describe_bucket_cap(options) + ", up to the end of a tensor";
}

}  // namespace

const OptimizerDescriptor& ddp_kind() {
  static const OptimizerDescriptor kind{
      .name = "ddp",
      .options = AnyOptions(O{{.bucket_cap_mb = 25}}),
      .keys = joined(moment_keys(), own_keys()),
      .has_expert_groups = true,
      .replicates_state = true,
      .fill_defaults = own_defaults,
      .plan = plan,
      .axes = axes,
      .arithmetic_axes = arithmetic_axes,
      .describe_buckets = describe_buckets,
  };
  return kind;
}

}  // namespace stepcast
