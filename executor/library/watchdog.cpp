#include "executor/library/watchdog.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <condition_variable>

namespace stepcast::executor {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr Seconds longest_interval{1};
constexpr int looks_in_timeout = 20;

}  // namespace

std::string describe_failure(const Network& network, const Device& device, std::string_view reason) {
  const std::string last = device.last_collective();
  return fmt::format("rank {}: {}; last collective: {}", network.rank(), reason, last.empty() ? "none yet" : last);
}

Watchdog::Watchdog(Network& network, Device& device) : network_(network), device_(device) {
  // Every wait for a CPU's collective is ours, and has the timeout.
  if (network.size() == 1 || device.info().is_cpu) return;
  thread_ = std::jthread([this](const std::stop_token& stop) { keep_watch(stop); });
}

std::optional<std::string> Watchdog::verdict() const {
  const std::lock_guard lock(mutex_);
  return verdict_;
}

void Watchdog::keep_watch(const std::stop_token& stop) {
  const Seconds timeout{network_.timeout_seconds()};
  const Seconds interval = std::min(longest_interval, timeout / looks_in_timeout);
  std::mutex sleeping;
  std::unique_lock lock(sleeping);
  std::condition_variable_any never;
  std::optional<std::int64_t> watched;
  Clock::time_point since;
  try {
    while (!never.wait_for(lock, stop, interval, [&] { return stop.stop_requested(); })) {
      const std::optional<std::int64_t> open = device_.oldest_open_exchange();
      if (!open || open != watched) since = Clock::now();
      watched = open;
      if (Clock::now() - since < timeout) continue;
      return strike(fmt::format("a collective has stood for {:g} s; a peer has died or stalled", timeout.count()));
    }
  } catch (const MachineError& error) {
    strike(error.what());
  }
}

void Watchdog::strike(std::string_view reason) {
  const std::string verdict = describe_failure(network_, device_, reason);
  {
    const std::lock_guard lock(mutex_);
    verdict_ = verdict;
  }
  // The caller may be far from its next call of ours.
  fmt::print(stderr, "stepcast: {}. The collectives are aborted, and the weights are undefined.\n", verdict);
  network_.interrupt();
  device_.abort_exchanges();
}

}  // namespace stepcast::executor
