#include <algorithm>
#include <memory>
#include <numeric>
#include <set>

#include "sim/optimizers/sparse/sparse.hpp"
#include "sim/plan/builder/buckets.hpp"
#include "sim/plan/builder/steps.hpp"

namespace stepcast {
namespace {

constexpr int scalar_launches = 4;

/// The steps up to `until` that have one density.
struct Phase {
  std::int64_t until = for_ever;
  bool dense = false;
  double density = 1;
};

std::vector<Phase> phases_of(const SparseOptions& options) {
  if (options.effective_scheme() == SparseScheme::dense) return {{.dense = true}};
  std::vector<Phase> phases;
  if (options.warmup_steps > 0) phases.push_back({.until = options.warmup_steps, .dense = true});
  const auto add = [&](std::int64_t until, double density) {
    if (until <= options.warmup_steps) return;
    if (!phases.empty() && !phases.back().dense && phases.back().density == density) phases.pop_back();
    phases.push_back({until, false, density});
  };
  for (std::int64_t epoch = 0; const double density : options.density_schedule) {
    add(++epoch * options.steps_per_epoch, density);
  }
  add(for_ever, options.density);
  return phases;
}

class SparsePlanner {
 public:
  explicit SparsePlanner(ProgramBuilder& builder)
      : builder_(builder),
        buckets_(builder.tensors().size()),
        layout_(std::make_shared<const SparseLayout>(lay_out_sparse(builder, buckets_))),
        ranks_(builder.group(std::string(sparse_stream_name), builder.workload().replicas)),
        control_(allocate_update_control(builder)) {}

  void plan() {
    builder_.program().sparse = layout_;
    builder_.program().variants.clear();
    for (const Phase& phase : phases_of(layout_->options)) plan_phase(phase);
    add_sparse_notes(builder_);
  }

 private:
  void plan_phase(const Phase& phase) {
    const bool keeps_threshold = !phase.dense && layout_->scheme().keeps_threshold();
    const bool keeps_regions = keeps_threshold && layout_->scheme().pattern == SparsePattern::regions;
    const int thresholds = keeps_threshold ? layout_->options.threshold_period : 1;
    const int regions = keeps_regions ? layout_->options.region_period : 1;
    for (const int period : std::set<int, std::greater<>>{std::lcm(thresholds, regions), thresholds, regions, 1}) {
      builder_.program().variants.push_back({.period = period, .until = phase.until});
      plan_step({phase.dense, phase.density, period % thresholds == 0, keeps_regions && period % regions == 0});
    }
  }

  void plan_step(const SparseStep& step) {
    ReadyBuckets ready(buckets_, ReductionStart::at_once, 0);
    ScheduleHooks hooks;
    hooks.after_gradient = [&](int tensor) {
      builder_.upstream_hook(HostTask::gradient_hook);
      if (builder_.job().training.software == Software::ok_topk) builder_.upstream_host_wait("gradient hook");
      ready.gradient_ready(tensor);
      for (const int group : ready.take()) start(step, group);
    };
    issue_schedule(builder_, hooks);
    for (const int group : ready.take_rest()) start(step, group);
    issue_held_back();
    builder_.follow(main_stream, ranks_.stream);
    update(step.dense);
  }

  /// All from a group's first host wait on is held back until the next group's gradients are queued, so that the GPU
  /// has a part of the backward pass to do while the host waits.
  void start(const SparseStep& step, int group) {
    issue_held_back();
    builder_.follow(ranks_.stream, main_stream);
    std::vector<Operation>& operations = builder_.operations();
    const auto first = std::ssize(operations);
    reduce_group(builder_, *layout_, ranks_, step, group);
    const auto wait = std::find_if(operations.begin() + first, operations.end(), [](const Operation& operation) {
      return std::holds_alternative<HostWait>(operation.body);
    });
    held_back_.assign(wait, operations.end());
    operations.erase(wait, operations.end());
  }

  void issue_held_back() {
    builder_.operations().insert(builder_.operations().end(), held_back_.begin(), held_back_.end());
    held_back_.clear();
  }

  void update(bool after_dense) {
    builder_.upstream_host_work(HostTask::optimizer_step);
    // Every rank holds the whole output, so the norm needs no call.
    const Range squares = sum_gradient_squares(builder_, main_stream, ProcessGroup());
    const float terms = after_dense ? 0 : static_cast<float>(layout_->ranks);
    begin_update(builder_, {.squares = squares, .control = control_, .unscaled_terms = terms}, scalar_launches);
    const Partition& partition = builder_.program().partitions.front();
    if (layout_->options.update == SparseUpdate::adam) {
      builder_.kernels().adam({"Adam"}, {0, partition.layout.whole(), control_});
    } else {
      builder_.kernels().sgd({0, static_cast<float>(layout_->options.momentum), control_});
    }
  }

  ProgramBuilder& builder_;
  Buckets buckets_;
  std::shared_ptr<const SparseLayout> layout_;
  ProcessGroup ranks_;
  Range control_;
  std::vector<Operation> held_back_;
};

}  // namespace

void plan_sparse(ProgramBuilder& builder) { SparsePlanner(builder).plan(); }

}  // namespace stepcast
