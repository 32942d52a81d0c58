#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "sim/base/errors.hpp"

namespace stepcast::executor {

inline constexpr double default_timeout_seconds = 600;

/// Messages between two ranks on one channel arrive in the order sent.
using Channel = int;
inline constexpr Channel host_channel = 0;
inline constexpr std::size_t largest_message_bytes = std::size_t{1} << 30;

/// One rank's end of the messages between hosts: set-up and checkpoints, and the CPU back end's collectives.
class Network {
 public:
  Network(int rank, int size) : rank_(rank), size_(size) {}
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  virtual ~Network() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  // These two return at once. The memory must stay as it is until the channel has settled.
  virtual void send(Channel channel, int peer, std::span<const std::byte> message) = 0;
  virtual void receive(Channel channel, int peer, std::span<std::byte> message) = 0;
  /// Whether all of this rank's messages on the channel are complete.
  virtual bool has_settled(Channel channel) = 0;
  /// Gives up the channel's incomplete messages.
  virtual void abandon(Channel channel) noexcept = 0;

  /// Whether messages move while the rank makes no call. Another thread then calls the listener whenever a channel
  /// other than the host's has settled. Replacing the listener waits for a call in progress.
  virtual bool moves_by_itself() const { return false; }
  virtual void set_listener(const std::function<void()>& /*listener*/) {}

  double timeout_seconds() const { return timeout_seconds_; }
  void set_timeout_seconds(double seconds) { timeout_seconds_ = seconds; }
  /// Makes the present and all later waits fail. Safe from any thread.
  void interrupt() { interrupted_ = true; }
  bool interrupted() const { return interrupted_; }
  /// Whether the ranks are known to be in step: false once a wait has failed.
  bool is_sound() const { return sound_; }
  void give_up() { sound_ = false; }

 private:
  int rank_;
  int size_;
  double timeout_seconds_ = default_timeout_seconds;
  std::atomic<bool> interrupted_ = false;
  bool sound_ = true;
};

/// Paces a polling loop, and ends it with a MachineError when it has made no progress for the network's timeout.
class Waiter {
 public:
  Waiter(Network& network, std::string_view awaited) : network_(network), awaited_(awaited) {}

  void note_progress() { since_ = Clock::now(); }
  /// For a loop that waits in a way of its own.
  void check();
  /// Yields the processor, and sleeps once the wait is long enough for that to cost little.
  void pause();

 private:
  using Clock = std::chrono::steady_clock;

  Network& network_;
  std::string_view awaited_;
  Clock::time_point since_ = Clock::now();
};

/// Waits until the host channel has settled.
void settle(Network& network, std::string_view awaited);
void send_text(Network& network, int peer, std::string_view text);
std::string receive_text(Network& network, int peer);

// Every rank must call these, in the same order, and with none of its device's collectives unfinished.

/// Every rank's text on rank 0, and nothing on the others.
std::vector<std::string> gather(Network& network, const std::string& text);
/// Rank 0's bytes, in place.
void broadcast(Network& network, std::span<std::byte> bytes);
/// Rank 0's text.
std::string broadcast(Network& network, std::string text);
std::vector<std::string> all_gather(Network& network, const std::string& text);

/// A failure that every rank has heard of, so that they can end in order.
struct SharedMachineError : MachineError {
  using MachineError::MachineError;
};

/// Runs work that talks to no other rank. If it throws on any, all throw the error of the lowest such rank.
void together(Network& network, const std::function<void()>& work);

/// This rank's place among those that give the same `key`, such as the name of their host.
struct Sharing {
  int index = 0;
  int count = 1;
};
Sharing sharing_of(Network& network, const std::string& key);
std::string host_name();
/// How many ranks share rank 0's host.
int ranks_on_first_host(Network& network);

}  // namespace stepcast::executor
