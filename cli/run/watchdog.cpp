#include "cli/run/watchdog.hpp"

#include <fmt/core.h>
#include <pthread.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <future>
#include <utility>

#include "sim/base/text.hpp"

namespace stepcast::cli {
namespace {

constexpr timespec tick{.tv_nsec = 20'000'000};
/// For aborting the communicators and removing a partial checkpoint. Open MPI kills a rank one second after its
/// SIGTERM.
constexpr std::chrono::milliseconds time_to_unwind{700};
constexpr std::chrono::milliseconds time_to_report{250};
constexpr std::chrono::milliseconds note_interval{50};

/// Runs on a thread that a library started before `main`, as OpenBLAS does, where the signal would end the process.
/// That thread holds the signal from now on, and the process gets it again.
void hand_back(int signal, siginfo_t* /*details*/, void* context) {
  sigaddset(&static_cast<ucontext_t*>(context)->uc_sigmask, signal);
  ::kill(::getpid(), signal);
}

}  // namespace

sigset_t ending_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2}) {
    struct sigaction action{};
    ::sigaction(signal, nullptr, &action);
    if (signal != SIGHUP || action.sa_handler != SIG_IGN) sigaddset(&signals, signal);  // nohup
  }
  return signals;
}

void hold_ending_signals() {
  const sigset_t signals = ending_signals();
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  struct sigaction action{};
  action.sa_sigaction = hand_back;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  for (int signal = 1; signal < NSIG; ++signal) {
    if (sigismember(&signals, signal) == 1) ::sigaction(signal, &action, nullptr);
  }
}

Watchdog::Watchdog() : thread_([this](const std::stop_token& stop) { keep_watch(stop); }) {
  if (notes_.exist()) note_taker_ = std::jthread([this](const std::stop_token& stop) { keep_notes(stop); });
}

void Watchdog::keep_notes(const std::stop_token& stop) {
  for (; !stop.stop_requested(); std::this_thread::sleep_for(note_interval)) {
    const std::lock_guard lock(mutex_);
    if (network_ != nullptr && device_ != nullptr && !reported_)
      notes_.write(network_->rank(), device_->last_collective());
  }
}

void Watchdog::clear_note() {
  if (network_ != nullptr) notes_.write(network_->rank(), {});
}

void Watchdog::watch(executor::Network* network, const executor::Device* device) {
  const std::lock_guard lock(mutex_);
  clear_note();
  network_ = network;
  device_ = device;
}

void Watchdog::expect(const char* activity, double seconds) {
  const std::lock_guard lock(deadline_mutex_);
  activity_ = activity;
  deadline_ = Clock::now() + std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

void Watchdog::expect_nothing() { expect(nullptr, 0); }

void Watchdog::note_step(std::optional<std::int64_t> step) {
  const std::lock_guard lock(mutex_);
  step_ = step;
}

void Watchdog::report(std::string_view reason) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(reported_, true)) return;
  std::string line = "error: ";
  const bool has_peers = network_ != nullptr && network_->size() > 1;
  if (has_peers) line += fmt::format("rank {} on {}: ", network_->rank(), executor::host_name());
  line += reason;
  if (has_peers) {
    const std::string last = device_ != nullptr ? device_->last_collective() : "";
    line += fmt::format("; last collective: {}", last.empty() ? "none yet" : last);
  }
  if (step_) line += fmt::format("; after {} steps", *step_);
  std::fprintf(stderr, "%s\n", printable(line).c_str());
  clear_note();
}

std::optional<std::string> Watchdog::overdue() {
  const std::lock_guard lock(deadline_mutex_);
  if (activity_ == nullptr || Clock::now() < deadline_) return std::nullopt;
  return fmt::format("{} did not end within the timeout; raise --timeout if it was only slow", activity_);
}

void Watchdog::keep_watch(const std::stop_token& stop) {
  const sigset_t signals = ending_signals();
  std::optional<std::string> reason;
  while (!reason) {
    if (stop.stop_requested()) return;
    const int signal = ::sigtimedwait(&signals, nullptr, &tick);
    if (is_interrupt(signal)) exit_status_ = 128 + SIGINT;
    const bool defers = signal > 0 && !is_interrupt(signal) && defers_stops_;
    if (defers) asked_to_stop_ = true;
    reason = signal > 0 && !defers ? fmt::format("told to end ({})", ::strsignal(signal)) : overdue();
  }
  // Asking a hung driver for the last collective can hang too.
  const std::future<void> reporting = std::async(std::launch::async, [&] {
    report(*reason);
    const std::lock_guard lock(mutex_);
    if (network_ != nullptr) network_->interrupt();
  });
  if (reporting.wait_for(time_to_report) == std::future_status::timeout) {
    std::fprintf(stderr, "error: %s; the device does not answer\n", reason->c_str());
  } else {
    std::this_thread::sleep_for(time_to_unwind);
  }
  ::_exit(exit_status_);
}

}  // namespace stepcast::cli
