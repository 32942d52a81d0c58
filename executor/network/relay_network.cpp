#include "executor/network/relay_network.hpp"

#include <algorithm>
#include <utility>

namespace stepcast::executor {

std::optional<Relay::Batch> Relay::take() {
  std::unique_lock lock(mutex_);
  posted_.wait(lock, [this] { return closed_ || !untaken_.empty(); });
  if (closed_) return std::nullopt;
  Batch batch = std::move(untaken_.front());
  untaken_.pop_front();
  return batch;
}

void Relay::report(Channel channel, const std::string& failure) {
  {
    const std::lock_guard lock(mutex_);
    channels_[channel].is_carried = false;
    if (failure_.empty()) failure_ = failure;
  }
  reported_.notify_all();
  const std::lock_guard lock(listener_mutex_);
  if (channel != host_channel && listener_) listener_();
}

void Relay::close() {
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    if (failure_.empty()) failure_ = "the optimizer's connection to its peers is closed";
  }
  posted_.notify_all();
  reported_.notify_all();
}

class RelayNetwork final : public Network {
 public:
  RelayNetwork(std::shared_ptr<Relay> relay, int rank, int size) : Network(rank, size), relay_(std::move(relay)) {}

  void send(Channel channel, int peer, std::span<const std::byte> message) override {
    add(channel, {true, peer, {const_cast<std::byte*>(message.data()), message.size()}});
  }
  void receive(Channel channel, int peer, std::span<std::byte> message) override {
    add(channel, {false, peer, message});
  }

  bool has_settled(Channel channel) override {
    const std::lock_guard lock(relay_->mutex_);
    if (!relay_->failure_.empty()) throw MachineError(relay_->failure_);
    Relay::Traffic& traffic = relay_->channels_[channel];
    if (traffic.is_carried) return false;
    deliver_to_self(traffic.unposted);
    if (traffic.unposted.empty()) return true;
    traffic.is_carried = true;
    relay_->untaken_.push_back({channel, std::exchange(traffic.unposted, {})});
    relay_->posted_.notify_one();
    return false;
  }

  void abandon(Channel channel) noexcept override {
    std::unique_lock lock(relay_->mutex_);
    Relay::Traffic& traffic = relay_->channels_[channel];
    traffic.unposted.clear();
    // The host's messages lie on its stack, and the transport cannot let go of them before its own timeout.
    if (channel == host_channel) relay_->reported_.wait(lock, [&] { return !traffic.is_carried || relay_->closed_; });
  }

  bool moves_by_itself() const override { return true; }
  void set_listener(const std::function<void()>& listener) override {
    const std::lock_guard lock(relay_->listener_mutex_);
    relay_->listener_ = listener;
  }

 private:
  void add(Channel channel, const Relay::Message& message) {
    const std::lock_guard lock(relay_->mutex_);
    relay_->channels_[channel].unposted.push_back(message);
  }

  void deliver_to_self(std::vector<Relay::Message>& messages) const {
    const auto is_own = [this](const Relay::Message& message) { return message.peer == rank(); };
    auto into = messages.begin();
    for (const Relay::Message& message : messages) {
      if (!is_own(message) || !message.sends) continue;
      into = std::find_if(into, messages.end(), [&](const auto& other) { return is_own(other) && !other.sends; });
      std::ranges::copy(message.bytes, (into++)->bytes.begin());
    }
    std::erase_if(messages, is_own);
  }

  std::shared_ptr<Relay> relay_;
};

std::unique_ptr<Network> make_relay_network(std::shared_ptr<Relay> relay, int rank, int size) {
  return std::make_unique<RelayNetwork>(std::move(relay), rank, size);
}

}  // namespace stepcast::executor
