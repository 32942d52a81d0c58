#pragma once

#include <chrono>
#include <functional>
#include <memory>

#include "executor/run/backend.hpp"

namespace stepcast::executor {

/// The ranks that take a measurement together. Every function that takes one must be called by all of them.
struct Machine {
  Network& network;
  Backend backend = Backend::cpu;
  /// Called with a literal before each piece of work, none of which takes longer than a step or a few seconds.
  std::function<void(const char* activity)> on_activity;
  std::shared_ptr<CompiledKernels> compiled = std::make_shared<CompiledKernels>();

  /// A device keeps all that it hands out, so each measurement opens its own.
  std::unique_ptr<Device> open() const { return open_device(backend, network, GpuChoice::in_turn, compiled); }
  void begin(const char* activity) const {
    if (network.interrupted()) throw MachineError(std::string("interrupted before ") + activity);
    if (on_activity) on_activity(activity);
  }
};

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

}  // namespace stepcast::executor
