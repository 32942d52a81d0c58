#include "executor/step/runner.hpp"

#include <algorithm>
#include <utility>

namespace stepcast::executor {

Runner::Runner(Rank& rank, const ScriptOptions& options)
    : rank_(rank),
      device_(rank.device),
      script_(write_script(rank, options)),
      joint_(device_.add_event(false)),
      graphs_(script_.variants.size()) {
  go_to(0);
}

void Runner::go_to(std::int64_t step) {
  step_ = step;
  position_ = 0;
  has_variant_ = false;
  is_steady_ = script_.variants.size() == 1;
}

void Runner::begin_next_step() {
  ++step_;
  position_ = 0;
  has_variant_ = false;
}

/// Variants go by the updates, so that a skipped step is run again and leaves out nothing that later ones need.
void Runner::choose_variant() {
  if (std::exchange(has_variant_, true) || is_steady_) return;
  const Program& program = rank_.program;
  const std::int64_t updates = rank_.read_counters().updates;
  const StepVariant& variant = program.variant_after(updates, updates == rank_.fresh_at);
  variant_ = &variant - program.variants.data();
  is_steady_ = &variant == &program.variant_at(0) && variant.period == 1;
}

void Runner::issue(const Instruction& instruction) {
  if (std::exchange(replayed_, false)) fork_streams();
  const Stream stream = instruction.stream;
  if (const auto* launches = std::get_if<Launches>(&instruction.body)) {
    for (const kernels::Launch& launch : *launches) device_.launch(launch, stream);
  } else if (const auto* exchange = std::get_if<PreparedExchange>(&instruction.body)) {
    received_bytes_ += instruction.received_bytes;
    if (!instruction.sized_calls.empty())
      received_bytes_ += size_exchange(device_, stream, *exchange, instruction.sized_calls);
    device_.exchange(*exchange, stream);
  } else if (const auto* load = std::get_if<const LoadList*>(&instruction.body)) {
    (*load)->run(device_, stream);
  } else if (const auto* record = std::get_if<Record>(&instruction.body)) {
    device_.record(record->event, stream);
  } else if (const auto* wait = std::get_if<Wait>(&instruction.body)) {
    device_.wait(wait->event, stream);
  } else {
    device_.finish(stream);
  }
}

const Mark* Runner::run_to_mark() {
  choose_variant();
  for (; position_ < instructions().size(); ++position_) {
    if (const auto* mark = std::get_if<Mark>(&instructions()[position_].body)) return mark;
    issue(instructions()[position_]);
  }
  return nullptr;
}

void Runner::skip_to_mark() {
  for (; !std::holds_alternative<Mark>(instructions()[position_].body); ++position_) {
    const Instruction& instruction = instructions()[position_];
    if (std::holds_alternative<Record>(instruction.body) || std::holds_alternative<Wait>(instruction.body)) {
      issue(instruction);
    }
  }
}

void Runner::run_step(const Model& model) {
  choose_variant();
  const std::size_t start = position_;
  const auto run_up_to = [&](std::size_t end) {
    for (; position_ < end; ++position_) {
      const Instruction& instruction = instructions()[position_];
      const auto* mark = std::get_if<Mark>(&instruction.body);
      mark != nullptr ? model(*mark) : issue(instruction);
    }
  };
  run_up_to(instructions().size());
  begin_next_step();
  run_up_to(start);
}

void Runner::join_streams() {
  if (replayed_) return;
  for (const auto& [id, stream] : script_.side_streams) {
    device_.record(joint_, stream);
    device_.wait(joint_, Stream::main);
  }
}

/// Makes the other streams wait for the main one, and moves every event there. CUDA lets no wait cross the edge of a
/// capture, in either direction; with the streams joined, such a wait has nothing left to wait for.
void Runner::fork_streams() {
  device_.record(joint_, Stream::main);
  for (const auto& [id, stream] : script_.side_streams) device_.wait(joint_, stream);
  for (const Event event : script_.events) device_.record(event, Stream::main);
}

void Runner::replay_step(const Model& model) {
  choose_variant();
  std::optional<Graph>& graph = graphs_[variant_];
  const std::size_t start = position_;
  join_streams();
  if (graph) {
    for (const Instruction& instruction : instructions()) received_bytes_ += instruction.received_bytes;
    begin_next_step();
    position_ = start;
  } else {
    replayed_ = false;
    device_.begin_capture();
    fork_streams();
    run_step(model);
    join_streams();
    graph = device_.end_capture();
  }
  device_.replay(*graph);
  replayed_ = true;
}

std::vector<TimedInstruction> Runner::time_step(const Model& model) {
  choose_variant();
  const std::span<const Instruction> step = instructions();
  const auto takes_time = [](const Instruction& instruction) {
    return std::holds_alternative<Launches>(instruction.body) ||
           std::holds_alternative<const LoadList*>(instruction.body) ||
           std::holds_alternative<PreparedExchange>(instruction.body);
  };
  std::vector<Event> stamps(1 + 2 * std::ranges::count_if(step, takes_time));
  for (Event& stamp : stamps) stamp = device_.add_event(true);

  std::vector<TimedInstruction> timed;
  auto stamp = stamps.begin();
  join_streams();
  device_.record(*stamp++, Stream::main);
  fork_streams();
  for (const Instruction& instruction : step) {
    if (takes_time(instruction)) device_.record(*stamp++, instruction.stream);
    const auto* mark = std::get_if<Mark>(&instruction.body);
    mark != nullptr ? model(*mark) : issue(instruction);
    if (!takes_time(instruction)) continue;
    device_.record(*stamp++, instruction.stream);
    timed.push_back({&instruction});
  }
  begin_next_step();
  device_.finish_all();
  stamp = stamps.begin() + 1;
  for (TimedInstruction& each : timed) {
    each.start_seconds = device_.seconds_between(stamps.front(), *stamp++);
    each.end_seconds = device_.seconds_between(stamps.front(), *stamp++);
  }
  return timed;
}

}  // namespace stepcast::executor
