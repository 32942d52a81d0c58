#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "executor/step/script.hpp"

namespace stepcast::executor {

/// When an instruction ran, counted from the start of its step.
struct TimedInstruction {
  const Instruction* instruction = nullptr;
  double start_seconds = 0;
  double end_seconds = 0;
};

/// Issues a rank's steps to its device, whatever the optimizer. It waits for nothing and allocates nothing, unless a
/// function says so or the plan needs it: a HostWait, a size known only at run time, or a choice between variants.
class Runner {
 public:
  /// Does at a mark what the model would.
  using Model = std::function<void(const Mark&)>;

  /// All ranks must call it.
  explicit Runner(Rank& rank, const ScriptOptions& options = {});

  const Script& script() const { return script_; }
  /// The step being issued, counted from the start of training.
  std::int64_t step() const { return step_; }
  /// What the optimizer's calls so far bring to this rank from others.
  std::int64_t received_bytes() const { return received_bytes_; }
  /// Continues from the beginning of another step.
  void go_to(std::int64_t step);

  /// Issues up to the next mark, and stays before it. Null at the step's end.
  const Mark* run_to_mark();
  /// The same, but it keeps only the order of the streams, and launches nothing.
  void skip_to_mark();
  void pass_mark() { ++position_; }
  /// Where it stands within the step, to issue a part of it again.
  std::size_t position() const { return position_; }
  void return_to(std::size_t position) { position_ = position; }
  /// For a caller's `update` mark.
  const kernels::BeginUpdate& decision() const { return script_.decisions[variant_]; }
  void begin_next_step();

  /// Issues one whole step: from here to the same point of the next.
  void run_step(const Model& model);
  /// The same as one launch of a graph, which the first call captures. `model` is called only then, and must only
  /// queue work.
  void replay_step(const Model& model);
  /// Runs a step between events, and waits for it.
  std::vector<TimedInstruction> time_step(const Model& model);

  /// Makes the main stream wait for the others.
  void join_streams();

 private:
  std::span<const Instruction> instructions() const { return script_.variants[variant_]; }
  void choose_variant();
  void issue(const Instruction& instruction);
  void fork_streams();

  Rank& rank_;
  Device& device_;
  Script script_;
  Event joint_;
  std::vector<std::optional<Graph>> graphs_;  ///< One for each variant.
  std::int64_t step_ = 0;
  std::size_t variant_ = 0;
  std::size_t position_ = 0;
  std::int64_t received_bytes_ = 0;
  bool has_variant_ = false;  ///< `variant_` is this step's.
  bool is_steady_ = false;    ///< It is that of all later steps too.
  bool replayed_ = false;     ///< The latest work was a graph's, all of which counts as the main stream's.
};

}  // namespace stepcast::executor
