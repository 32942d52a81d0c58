#include "executor/measure/rig.hpp"

#include <algorithm>

#include "executor/run/statistics.hpp"
#include "sim/plan/sparse/schemes.hpp"

namespace stepcast::executor {
namespace {

ScriptOptions script_options(Rank& rank, const RigOptions& options, std::optional<ModelLoad>& load) {
  if (!options.with_load && !options.stand_in) return {};
  together(rank.network, [&] { load.emplace(rank.device, needs_of(rank.plan, rank.program)); });
  return {&*load, options.stand_in};
}

}  // namespace

Rig::Rig(const Machine& machine, const Job& job, const Plan& plan, const RigOptions& options)
    : machine_(machine),
      replays_(job.training.cuda_graphs),
      device_(machine.open()),
      rank_(plan, machine.network, *device_, {.rehearses = static_cast<bool>(options.stand_in)}),
      runner_(rank_, script_options(rank_, options, load_)),
      gradients_(rank_, job.training.model_type(), 0),
      draws_(job.optimizer.find<SparseOptions>() != nullptr) {}

void Rig::write_gradient(const Mark& mark) {
  if (draws_) gradients_.write(mark, runner_.step());
}

void Rig::step() {
  machine_.begin("a step");
  const Runner::Model model = [&](const Mark& mark) { write_gradient(mark); };
  replays_ ? runner_.replay_step(model) : runner_.run_step(model);
  device_->finish(Stream::main);
}

void Rig::warm_up() {
  const auto write_all = [&](Mark::Kind kind) {
    const Stopwatch watch;
    for (int tensor = 0; tensor < std::ssize(rank_.tensors); ++tensor) gradients_.write({kind, tensor}, 0);
    device_->finish(Stream::main);
    return watch.seconds();
  };
  write_all(Mark::Kind::partial_gradient);
  if (draws_) draw_seconds_ = std::min(write_all(Mark::Kind::final_gradient), write_all(Mark::Kind::final_gradient));
  machine_.begin("the first step");
  runner_.run_step([&](const Mark& mark) { write_gradient(mark); });
  for (int done = 0; done < cycle_steps(); ++done) step();
  device_->finish_all();
}

int Rig::cycle_steps() const { return std::ranges::max(rank_.program.variants, {}, &StepVariant::period).period; }

std::vector<double> Rig::time_steps(int count) {
  largest_over_ranks(machine_.network, 0);
  // The first step finds no earlier gather in flight, and the ranks have only just met.
  step();
  std::vector<double> times;
  times.reserve(count);
  for (int done = 0; done < count; ++done) {
    const Stopwatch watch;
    step();
    times.push_back(watch.seconds() - draw_seconds_);
  }
  device_->finish_all();
  return times;
}

std::vector<TimedInstruction> Rig::trace_step(double head_start_seconds) {
  do {
    step();
  } while (rank_.program.variant_at(runner_.step()).period > 1);
  if (head_start_seconds > 0) load_->list_for(StandIn{head_start_seconds, 1}).run(*device_, Stream::main);
  return runner_.time_step([&](const Mark& mark) { write_gradient(mark); });
}

}  // namespace stepcast::executor
