#include "sim/engine/event_loop.hpp"

#include "sim/base/errors.hpp"
#include "sim/engine/findings.hpp"
#include "sim/engine/host.hpp"
#include "sim/engine/network.hpp"

namespace stepcast::engine {
namespace {

/// How many classes ahead each stage of prefetching runs.
constexpr std::size_t stage = 6;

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
  /// Thousands of classes outgrow the caches, and each pass would wait for memory at each of them.
  [[gnu::always_inline]] void look_ahead(const std::vector<int>& classes, std::size_t place) const {
    if (place + 3 * stage >= classes.size()) return;
    prefetch(&devices_[classes[place + 3 * stage]]);
    devices_[classes[place + 2 * stage]].prefetch_main_stream();
    devices_[classes[place + stage]].prefetch_next_launch();
  }

  void start_work() {
    // A class that starts a transfer touches its peers, so the list grows.
    for (std::size_t next = 0; next < world_.touched.size(); ++next) {
      look_ahead(world_.touched, next);
      if (next + stage < world_.touched.size()) prefetch(&hosts_[world_.touched[next + stage]]);
      const int index = world_.touched[next];
      Device& device = devices_[index];
      do {
        device.start_ready_work();
      } while (hosts_[index].run());
      device.share_memory();
    }
  }

  /// Kernels slow the transfers beside them, and these in turn the kernels.
  void set_rates() {
    network_.share_links();
    for (std::size_t next = 0; next < world_.touched.size(); ++next) {
      look_ahead(world_.touched, next);
      devices_[world_.touched[next]].set_kernel_speeds();
    }
    world_.touched.clear();
  }

  void fire_next_timers() {
    Timers& timers = world_.timers;
    world_.now = timers.earliest();
    require_countable(world_.now);
    const int first_flow = world_.flow_timer(0);
    due_.clear();
    due_classes_.clear();
    do {
      due_.push_back(timers.pop());
      due_classes_.push_back(due_.back() < first_flow ? due_.back() / world_.timers_per_class() : 0);
    } while (!timers.empty() && timers.earliest() == world_.now);
    for (std::size_t next = 0; next < due_.size(); ++next) {
      look_ahead(due_classes_, next);
      const StreamId stream = due_[next] - world_.stream_timer(due_classes_[next], 0);
      if (due_[next] >= first_flow) {
        network_.on_timer(due_[next] - first_flow);
      } else if (stream < world_.script.stream_count) {
        devices_[due_classes_[next]].on_timer(stream);
      } else {
        devices_[due_classes_[next]].touch();
      }
    }
  }

  World& world_;
  SteadyState& steady_state_;
  std::vector<Device> devices_;
  std::vector<Host> hosts_;
  Network network_;
  std::vector<int> due_;  ///< The timers that fire now.
  std::vector<int> due_classes_;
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
