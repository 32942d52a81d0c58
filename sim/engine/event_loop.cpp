#include "sim/engine/event_loop.hpp"

#include "sim/base/errors.hpp"
#include "sim/engine/findings.hpp"
#include "sim/engine/host.hpp"
#include "sim/engine/network.hpp"

namespace stepcast::engine {
namespace {

class EventLoop {
 public:
  EventLoop(World& world, SteadyState& steady_state)
      : world_(world), steady_state_(steady_state), network_(world, devices_) {
    const auto count = static_cast<int>(world.fold.classes.size());
    devices_.reserve(count);
    hosts_.reserve(count);
    for (int index = 0; index < count; ++index) {
      hosts_.emplace_back(world, devices_.emplace_back(world, network_, index), steady_state, index);
      devices_.back().touch();
    }
  }

  /// Returns whether the steady state was reached.
  bool run() {
    while (true) {
      start_work();
      if (steady_state_.reached()) return true;
      set_rates();
      if (world_.timers.empty()) return false;
      fire_next_timers();
    }
  }

 private:
  void start_work() {
    // A class that starts a transfer touches its peers, so the list grows.
    std::size_t next = 0;
    while (next < world_.touched.size()) {
      const int index = world_.touched[next++];
      do {
        devices_[index].start_ready_work();
      } while (hosts_[index].run());
    }
  }

  /// Kernels slow the transfers beside them, and these in turn the kernels.
  void set_rates() {
    for (const int index : world_.touched) devices_[index].share_memory();
    network_.share_links();
    for (const int index : world_.touched) devices_[index].set_kernel_speeds();
    world_.touched.clear();
  }

  void fire_next_timers() {
    Timers& timers = world_.timers;
    world_.now = timers.earliest();
    require_countable(world_.now);
    const int first_flow = world_.flow_timer(0);
    do {
      const int timer = timers.pop();
      if (timer >= first_flow) {
        network_.on_timer(timer - first_flow);
        continue;
      }
      Device& device = devices_[timer / world_.timers_per_class()];
      const StreamId stream = timer % world_.timers_per_class();
      if (stream < world_.script.stream_count) {
        device.on_timer(stream);
      } else {
        device.touch();
      }
    } while (!timers.empty() && timers.earliest() == world_.now);
  }

  World& world_;
  SteadyState& steady_state_;
  std::vector<Device> devices_;
  std::vector<Host> hosts_;
  Network network_;
};

}  // namespace

void require_countable(Picoseconds time) {
  if (time >= longest_time) {
    throw InputError(
        "a step of this job would take days, which is too long to simulate. Check batch.global, the "
        "model's size and the cluster's bandwidths");
  }
}

std::optional<Outcome> run_steps(const Script& script, const Fold& fold, const Cluster& cluster,
                                 const Conditions& conditions, Recorder* recorder) {
  Findings findings(fold);
  World world{script, fold, conditions, findings, recorder};
  SteadyState steady_state(fold, conditions.fixed_steps);
  if (!EventLoop(world, steady_state).run()) return std::nullopt;
  Outcome outcome{steady_state.measure(), steady_state.step()};
  findings.report(outcome.step, cluster, outcome.prediction);
  return outcome;
}

}  // namespace stepcast::engine
