#include "sim/plan/builder/steps.hpp"

#include <algorithm>

namespace stepcast {
namespace {

/// A point in a schedule. `operation` counts from its call's `begin`.
struct Position {
  int call = 0;
  int repeat = 0;
  int operation = 0;
};

class ScheduleWalk {
 public:
  ScheduleWalk(ProgramBuilder& builder, const ScheduleHooks& hooks)
      : builder_(builder),
        workload_(builder.workload()),
        stage_(builder.stage()),
        operations_(builder.operations()),
        hooks_(hooks) {}

  void run() {
    int call = 0;
    for (std::int64_t passes_done = 0; const Pass& pass : stage_.passes) {
      if (hooks_.every_micro_batch) look_ahead(passes_done++);
      while (call < pass.begin) visit_call(call++);
      if (hooks_.before_pass) hook_at({call}, [&] { hooks_.before_pass(pass); });
      while (call < pass.end) visit_call(call++);
      if (hooks_.after_pass) hook_at({call}, [&] { hooks_.after_pass(pass); });
    }
    while (call < std::ssize(stage_.schedule)) visit_call(call++);
    issue_up_to({call});
  }

 private:
  /// After the first, every micro-batch adds the same, so a few of them tell whether all will fit.
  void look_ahead(std::int64_t passes_done) {
    constexpr std::int64_t sample_passes = 8;
    if (passes_done == sample_passes) operations_before_sample_ = std::ssize(operations_);
    if (passes_done != 2 * sample_passes) return;
    const std::int64_t samples_left = (std::ssize(stage_.passes) - passes_done - 1) / sample_passes;
    builder_.require_room(samples_left * (std::ssize(operations_) - operations_before_sample_));
  }

  void visit_call(int index) {
    const Call& call = stage_.schedule[index];
    const bool weights = hooks_.before_weight && (call.first_use || hooks_.every_micro_batch);
    const bool gradients = hooks_.after_gradient && (call.final_gradients || hooks_.every_micro_batch);
    if (!weights && !gradients) return;
    const auto& block = workload_.blocks[call.block].operations;
    for (int repeat = 0; repeat < call.repeat; ++repeat) {
      const int first = call.first_tensor + repeat * call.tensor_step;
      for (int at = 0; at < call.end - call.begin; ++at) {
        const Operation::Body& body = block[call.begin + at].body;
        if (const auto* use = std::get_if<WeightUse>(&body); use != nullptr && weights) {
          hook_at({index, repeat, at}, [&] { hooks_.before_weight(first + use->tensor); });
        } else if (const auto* ready = std::get_if<GradientReady>(&body); ready != nullptr && gradients) {
          hook_at({index, repeat, at + 1}, [&] { hooks_.after_gradient(first + ready->tensor); });
        }
      }
    }
  }

  /// If the hook adds operations, the schedule up to `position` goes in before them.
  template <class Hook>
  void hook_at(Position position, const Hook& hook) {
    const auto before = std::ssize(operations_);
    hook();
    const auto after = std::ssize(operations_);
    if (after == before) return;
    issue_up_to(position);
    std::rotate(operations_.begin() + before, operations_.begin() + after, operations_.end());
  }

  void issue_up_to(Position position) {
    if (issued_.call < position.call && (issued_.repeat > 0 || issued_.operation > 0)) {
      issue_within_call(stage_.schedule[issued_.call].repeat, 0);
      issued_ = {issued_.call + 1};
    }
    if (issued_.call < position.call) {
      operations_.push_back({.body = Replay{issued_.call, position.call}, .name = "passes"});
      issued_ = {position.call};
    }
    if (position.repeat > 0 || position.operation > 0) issue_within_call(position.repeat, position.operation);
  }

  void issue_within_call(int repeat, int operation) {
    const Call& call = stage_.schedule[issued_.call];
    const int length = call.end - call.begin;
    if (issued_.repeat < repeat && issued_.operation > 0) issue_slice(1, length, true);
    if (issued_.repeat < repeat) issue_slice(repeat - issued_.repeat, length, true);
    issue_slice(1, operation, false);
  }

  /// Issues `repeats` times the operations from the last one issued up to `end`.
  void issue_slice(int repeats, int end, bool ends_repeat) {
    if (issued_.operation < end) {
      Call slice = stage_.schedule[issued_.call];
      slice.first_tensor += issued_.repeat * slice.tensor_step;
      slice.end = slice.begin + end;
      slice.begin += issued_.operation;
      slice.repeat = repeats;
      operations_.push_back({.body = slice, .name = "passes"});
    }
    if (ends_repeat) issued_.repeat += repeats;
    issued_.operation = ends_repeat ? 0 : end;
  }

  const ProgramBuilder& builder_;
  const Workload& workload_;
  const Stage& stage_;
  std::vector<Operation>& operations_;
  const ScheduleHooks& hooks_;
  Position issued_;
  std::int64_t operations_before_sample_ = 0;
};

}  // namespace

void issue_schedule(ProgramBuilder& builder, const ScheduleHooks& hooks) {
  // Every rank runs the training loop. On the first stage it opens the embedding's block.
  if (builder.program().stage > 0) builder.upstream_host_work(HostTask::step);
  ScheduleWalk(builder, hooks).run();
}

}  // namespace stepcast
