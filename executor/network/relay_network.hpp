#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "executor/network/network.hpp"

namespace stepcast::executor {

/// Hands a rank's messages to a transport of the caller's that can only block, such as PyTorch's gloo. The caller's
/// threads take a batch, carry it, and report back. Batches of different channels must be carried at the same time.
class Relay {
 public:
  struct Message {
    bool sends = true;
    int peer = 0;  ///< Never this rank.
    std::span<std::byte> bytes;
  };
  struct Batch {
    Channel channel = host_channel;
    std::vector<Message> messages;  ///< All must be started before any is waited for.
  };

  /// Waits for a batch. Nothing once the relay is closed.
  std::optional<Batch> take();
  /// The batch of this channel is over. A `failure` ends all traffic, with that message.
  void report(Channel channel, const std::string& failure = {});
  void close();

 private:
  friend class RelayNetwork;

  struct Traffic {
    std::vector<Message> unposted;
    bool is_carried = false;
  };

  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable reported_;
  std::map<Channel, Traffic> channels_;
  std::deque<Batch> untaken_;
  std::string failure_;
  bool closed_ = false;
  std::mutex listener_mutex_;  ///< Apart, since the listener calls the network.
  std::function<void()> listener_;
};

/// The memory of a batch on any channel but the host's is the device's, which must live until the batch is reported.
std::unique_ptr<Network> make_relay_network(std::shared_ptr<Relay> relay, int rank, int size);

}  // namespace stepcast::executor
