#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>

#include "executor/device/device.hpp"
#include "executor/network/network.hpp"

namespace stepcast::executor {

/// Names the rank and its last collective.
std::string describe_failure(const Network& network, const Device& device, std::string_view reason);

/// A GPU's collectives are only queued, so a stalled peer would hang the caller in a wait of its own, which has no
/// timeout. This aborts a collective that has stood for the network's timeout, and interrupts the network.
class Watchdog {
 public:
  Watchdog(Network& network, Device& device);

  /// Why it has struck, if it has.
  std::optional<std::string> verdict() const;

 private:
  void keep_watch(const std::stop_token& stop);
  void strike(std::string_view reason);

  Network& network_;
  Device& device_;
  mutable std::mutex mutex_;
  std::optional<std::string> verdict_;
  std::jthread thread_;
};

}  // namespace stepcast::executor
