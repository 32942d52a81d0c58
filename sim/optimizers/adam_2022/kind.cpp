#include <algorithm>
#include <optional>

#include "sim/optimizers/adam/layout.hpp"
#include "sim/plan/builder/steps.hpp"

namespace stepcast {
namespace {

using namespace rules;

struct Adam2022Options : ApexOptions {
  bool fused_grad_copy = false;
};

constexpr int scalar_launches = 2;
constexpr int fills_per_bucket = 6;  ///< One for each hyperparameter that the kernel reads from the device.

class Adam2022Planner {
 public:
  explicit Adam2022Planner(ProgramBuilder& builder)
      : builder_(builder),
        options_(builder.job().optimizer.as<Adam2022Options>()),
        layout_(builder, {options_}, {}),
        owners_(builder.group("distributed", layout_.owners())) {
    if (layout_.copies().size > 1) copies_ = builder.group("redundant", layout_.copies());
    builder.choose_kernels<ApexKernels>(options_.fused_grad_copy, true);
    note_defects();
  }

  void plan() {
    // The last bucket never counts as full, because the layout might still grow.
    Buckets counted = layout_.buckets();
    for (BucketSpan& span : counted.awaiting) span.end = std::min(span.end, counted.size() - 1);
    ReadyBuckets ready(counted, options_.overlap_grad_sync ? ReductionStart::at_once : ReductionStart::after_schedule,
                       0);
    auto gradients_left = std::ssize(trained_tensors(builder_));
    issue_schedule(builder_, {.after_gradient = [&](int tensor) {
                     builder_.upstream_hook(HostTask::gradient_hook);
                     if (!is_shared(builder_.tensors()[tensor])) ready.gradient_ready(tensor);
                     if (--gradients_left > 0) reduce(ready.take(options_.pipeline_size));
                   }});
    sum_shared_gradients(builder_);
    reduce(ready.take_rest());
    running_.finish(builder_, layout_);

    builder_.upstream_host_work(HostTask::optimizer_step);
    const Range squares = sum_gradient_squares(builder_, main_stream, owners_);
    begin_update(builder_, {.squares = squares, .clip = ClipRule::exact, .control = layout_.control()},
                 scalar_launches);
    if (builder_.job().optimizer.hyper.max_grad_norm > 0) builder_.upstream_host_wait("read the gradient norm");
    update_and_gather();
  }

 private:
  void reduce(const std::vector<int>& batch) {
    if (batch.empty()) return;
    const float scale =
        options_.average_grad_sync ? 1.0F / static_cast<float>(builder_.workload().replicas.size) : 1.0F;
    std::vector<Range> wholes;
    wholes.reserve(batch.size());
    for (const int bucket : batch) wholes.push_back(layout_.collect_gradients(bucket, scale));
    running_.finish(builder_, layout_);
    if (owners_.shape.size == 1 && !copies_) return;
    running_.buckets = batch;
    const EventId collected = builder_.record(main_stream);
    const auto depth = static_cast<std::size_t>(options_.pipeline_size);
    for (std::size_t index = 0; index < batch.size(); ++index) {
      // The side stream of this bucket last waited for the one `depth` before it.
      EventId done = index < depth ? collected : running_.ends[index - depth];
      const Range shard = layout_.reduced_shard(batch[index]);
      const auto issue = [&](const ProcessGroup& group, const Collective& call) {
        builder_.wait(group.stream, done);
        builder_.collective({"gradients", group.stream, batch[index], Purpose::gradient_sync}, call);
        done = builder_.record(group.stream);
      };
      if (owners_.shape.size > 1) issue(owners_, owners_.reduce_scatter(wholes[index], shard));
      if (copies_) issue(*copies_, copies_->all_reduce(shard));
      running_.ends.push_back(done);
    }
  }

  /// Each bucket is updated, gathered and unpacked on one side stream, so that neighbours overlap.
  void update_and_gather() {
    const int count = layout_.buckets().size();
    std::vector<StreamId> streams;
    const EventId decided = builder_.record(main_stream);
    for (int index = 0; index < std::min(options_.pipeline_size, count); ++index) {
      streams.push_back(builder_.stream("pipeline " + std::to_string(index)));
      builder_.wait(streams.back(), decided);
    }
    // A bucket's unpack is issued just before its stream's next bucket, which then takes over the freed slot.
    const auto depth = static_cast<int>(streams.size());
    std::vector<std::optional<EventId>> gathered(count);
    for (int bucket = 0; bucket < count + depth; ++bucket) {
      const StreamId stream = streams[bucket % depth];
      if (bucket >= depth) {
        if (const auto done = gathered[bucket - depth]) builder_.wait(stream, *done);
        layout_.unpack(bucket - depth, stream);
      }
      if (bucket >= count) continue;
      builder_.upstream_host_work(HostTask::visit_bucket);
      builder_.upstream_kernel({"hyperparameters", stream, bucket}, MemoryPass{24, fills_per_bucket});
      builder_.kernels().adam({"Adam", stream, bucket}, {0, layout_.buckets().list[bucket].extent, layout_.control()});
      if (owners_.shape.size == 1) continue;
      gathered[bucket] =
          builder_.launch(owners_, stream, {.name = "weights", .index = bucket, .purpose = Purpose::weight_gather},
                          layout_.gather_call(bucket, owners_));
    }
    for (const StreamId stream : streams) builder_.follow(main_stream, stream);
  }

  void note_defects() {
    if (builder_.job().training.precision == Precision::fp16) {
      builder_.upstream_defect("adam-2022-overflow",
                               "Apex's early Adam applies non-finite gradients instead of skipping the step");
    }
    if (options_.fused_grad_copy) {
      builder_.upstream_defect("adam-2022-fused-copy", "Apex's early Adam fails at construction with fused_grad_copy");
    }
    if (builder_.model_parallel() && builder_.job().optimizer.hyper.max_grad_norm > 0) {
      builder_.upstream_defect("adam-2022-norm", "Apex's early Adam clips each model-parallel rank by its own norm");
    }
  }

  ProgramBuilder& builder_;
  const Adam2022Options& options_;
  ApexLayout layout_;
  ProcessGroup owners_;
  std::optional<ProcessGroup> copies_;
  RunningReductions running_;  ///< With an end for each bucket of the latest batch.
};

std::vector<JobKey> keys() {
  return joined(
      joined({moment_keys().front()}, apex_keys()),
      {{"fused_grad_copy", fields::flag(option<&Adam2022Options::fused_grad_copy>), "Copy gradients in one call"}});
}

void own_defaults(Job& job, const JobDraft& draft, Notes& /*notes*/) {
  auto& adam = job.optimizer.as<ApexOptions>();
  if (!draft.find("optimizer.grad_sync_dtype")) adam.grad_sync_dtype = adam.dtype;
  if (!draft.find("optimizer.param_sync_dtype")) adam.param_sync_dtype = adam.grad_sync_dtype;
}

Verdict check(const Job& job, int /*gpus_per_node*/) {
  if (auto violation = check_amsgrad(job)) return violation;
  const auto& adam = job.optimizer.as<ApexOptions>();
  if (adam.dtype != DType::fp32) {
    return broken({"optimizer.dtype"}, "optimizer.dtype is {}, but adam-2022 keeps its state in fp32; use that",
                  name_of(adam.dtype));
  }
  if (adam.grad_sync_dtype == DType::bf16) {
    return broken({"optimizer.grad_sync_dtype"},
                  "optimizer.grad_sync_dtype is bf16, which adam-2022 lacks; use fp32 or fp16");
  }
  if (adam.param_sync_dtype != adam.grad_sync_dtype) {
    return broken({"optimizer.param_sync_dtype", "optimizer.grad_sync_dtype"},
                  "optimizer.param_sync_dtype is {}, but adam-2022 needs it equal to grad_sync_dtype; use {}",
                  name_of(adam.param_sync_dtype), name_of(adam.grad_sync_dtype));
  }
  return check_distributed_size(job);
}

/// It has one type for all its traffic, and no bf16.
Assignments for_weights(const Optimizer& /*stated*/, DType /*type*/) {
  return {{"optimizer.grad_sync_dtype", "fp32"}, {"optimizer.param_sync_dtype", "fp32"}};
}

}  // namespace

const OptimizerDescriptor& adam_2022_kind() {
  static const OptimizerDescriptor kind{
      .name = "adam-2022",
      .options = AnyOptions(Adam2022Options{}),
      .keys = keys(),
      .fill_defaults = own_defaults,
      .check = check,
      .plan = [](ProgramBuilder& builder) { Adam2022Planner(builder).plan(); },
      .axes =
          [](const Job& job, int gpus_per_node) {
            return apex_axes(job, gpus_per_node, {{"optimizer.fused_grad_copy", off_on()}});
          },
      .arithmetic_axes = [](const Job&) { return apex_type_axes(DType::fp16); },
      .describe_buckets = adam_kind().describe_buckets,
      .rescale = adam_kind().rescale,
      .facts = [](const Job& job) { return apex_facts({job.optimizer.as<ApexOptions>()}); },
      .for_weights = for_weights,
  };
  return kind;
}

}  // namespace stepcast
