#pragma once

#include <atomic>
#include <chrono>
#include <csignal>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>

#include "cli/run/rank_notes.hpp"
#include "executor/device/device.hpp"
#include "executor/network/network.hpp"

namespace stepcast::cli {

/// Ctrl-C, or SIGUSR2, as which the launcher gets it past mpiexec. These end a run without a checkpoint.
inline bool is_interrupt(int signal) { return signal == SIGINT || signal == SIGUSR2; }
sigset_t ending_signals();
/// Keeps them for a Watchdog or the launcher. It must come before any thread starts.
void hold_ending_signals();

/// Ends this rank when it is told to, or when it hangs inside MPI or the GPU's driver, where no timeout of ours
/// reaches. Either way the rank first says which collective it was in.
class Watchdog {
 public:
  Watchdog();

  /// Null for what is about to be destroyed.
  void watch(executor::Network* network, const executor::Device* device);
  /// The activity, a literal, must be over or replaced within so many seconds.
  void expect(const char* activity, double seconds);
  void expect_nothing();
  void note_step(std::optional<std::int64_t> step);

  /// From here on, any ending signal but an interrupt is only noted.
  void defer_stops() { defers_stops_ = true; }
  bool asked_to_stop() const { return asked_to_stop_; }

  /// Prints why the rank ends, unless that has been said.
  void report(std::string_view reason);
  /// 3, or as a shell reports Ctrl-C.
  int exit_status() const { return exit_status_; }

 private:
  using Clock = std::chrono::steady_clock;

  void keep_watch(const std::stop_token& stop);
  void keep_notes(const std::stop_token& stop);
  void clear_note();
  std::optional<std::string> overdue();

  std::mutex mutex_;
  executor::Network* network_ = nullptr;
  const executor::Device* device_ = nullptr;
  std::optional<std::int64_t> step_;
  bool reported_ = false;
  const RankNotes notes_ = RankNotes::find();
  std::mutex deadline_mutex_;  ///< Apart, since the other is held while the device is asked, which can hang.
  const char* activity_ = nullptr;
  Clock::time_point deadline_;
  std::atomic<int> exit_status_ = 3;
  std::atomic<bool> defers_stops_ = false;
  std::atomic<bool> asked_to_stop_ = false;
  std::jthread thread_;
  std::jthread note_taker_;
};

}  // namespace stepcast::cli
