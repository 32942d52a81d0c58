#include "executor/network/network.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <new>
#include <thread>

#include "sim/base/text.hpp"

namespace stepcast::executor {
namespace {

/// A sleep overshoots by about 60 µs, which is a thousandth of this.
constexpr std::chrono::milliseconds longest_wait_awake{50};
constexpr std::chrono::microseconds nap{20};

template <class T>
std::span<std::byte> bytes_of_object(T& object) {
  return std::as_writable_bytes(std::span(&object, 1));
}

// The first letter of an outcome says which error it stands for.
constexpr char check_failed = 'c';
constexpr char bad_input = 'i';
constexpr char machine_failed = 'm';

std::string outcome_of(const std::function<void()>& work, const Network& network) {
  const std::string where = network.rank() > 0 ? fmt::format("on rank {}: ", network.rank()) : "";
  try {
    work();
    return {};
  } catch (const CheckFailure& failure) {
    return check_failed + where + failure.what();
  } catch (const InputError& error) {
    return bad_input + where + error.what();
  } catch (const MachineError& error) {
    if (!network.is_sound()) throw;
    return machine_failed + where + error.what();
  } catch (const std::bad_alloc&) {
    return machine_failed + where + "the host ran out of memory";
  }
}

}  // namespace

void Waiter::check() {
  const std::chrono::duration<double> waited = Clock::now() - since_;
  if (!network_.interrupted() && waited.count() <= network_.timeout_seconds()) return;
  network_.give_up();
  if (network_.interrupted()) throw MachineError(fmt::format("interrupted while waiting for {}", awaited_));
  throw MachineError(
      fmt::format("waited {:g} s for {}; a peer has died or stalled", network_.timeout_seconds(), awaited_));
}

void Waiter::pause() {
  check();
  if (Clock::now() - since_ < longest_wait_awake) return std::this_thread::yield();
  std::this_thread::sleep_for(nap);
}

void settle(Network& network, std::string_view awaited) {
  try {
    for (Waiter waiter(network, awaited); !network.has_settled(host_channel);) waiter.pause();
  } catch (...) {
    network.abandon(host_channel);
    throw;
  }
}

void send_text(Network& network, int peer, std::string_view text) {
  std::uint64_t size = text.size();
  network.send(host_channel, peer, bytes_of_object(size));
  if (size > 0) network.send(host_channel, peer, std::as_bytes(std::span(text)));
  settle(network, fmt::format("rank {} to take a message", peer));
}

std::string receive_text(Network& network, int peer) {
  const std::string awaited = fmt::format("a message from rank {}", peer);
  std::uint64_t size = 0;
  network.receive(host_channel, peer, bytes_of_object(size));
  settle(network, awaited);
  std::string text(size, '\0');
  if (size > 0) network.receive(host_channel, peer, std::as_writable_bytes(std::span(text)));
  settle(network, awaited);
  return text;
}

std::vector<std::string> gather(Network& network, const std::string& text) {
  if (network.rank() > 0) {
    send_text(network, 0, text);
    return {};
  }
  std::vector<std::string> texts{text};
  for (int peer = 1; peer < network.size(); ++peer) texts.push_back(receive_text(network, peer));
  return texts;
}

void broadcast(Network& network, std::span<std::byte> bytes) {
  // The ranks that have the bytes double each round.
  for (int holders = 1; holders < network.size() && !bytes.empty(); holders *= 2) {
    const int rank = network.rank();
    if (rank < holders && rank + holders < network.size()) network.send(host_channel, rank + holders, bytes);
    if (rank >= holders && rank < 2 * holders) network.receive(host_channel, rank - holders, bytes);
    settle(network, "a message from rank 0");
  }
}

std::string broadcast(Network& network, std::string text) {
  std::uint64_t size = text.size();
  broadcast(network, bytes_of_object(size));
  text.resize(size);
  broadcast(network, std::as_writable_bytes(std::span(text)));
  return text;
}

std::vector<std::string> all_gather(Network& network, const std::string& text) {
  constexpr char separator = '\x1e';
  const std::string joined = broadcast(network, join(gather(network, text), {&separator, 1}));
  const std::vector<std::string_view> parts = split(joined, separator);
  return {parts.begin(), parts.end()};
}

void together(Network& network, const std::function<void()>& work) {
  const std::vector<std::string> outcomes = gather(network, outcome_of(work, network));
  const auto failed = std::ranges::find_if_not(outcomes, &std::string::empty);
  const std::string outcome = broadcast(network, failed == outcomes.end() ? std::string() : *failed);
  if (outcome.empty()) return;
  if (outcome.front() == check_failed) throw CheckFailure(outcome.substr(1));
  if (outcome.front() == bad_input) throw InputError(outcome.substr(1));
  throw SharedMachineError(outcome.substr(1));
}

Sharing sharing_of(Network& network, const std::string& key) {
  const std::vector<std::string> keys = all_gather(network, key);
  return {static_cast<int>(std::count(keys.begin(), keys.begin() + network.rank(), key)),
          static_cast<int>(std::ranges::count(keys, key))};
}

int ranks_on_first_host(Network& network) {
  const std::vector<std::string> hosts = all_gather(network, host_name());
  return static_cast<int>(std::ranges::count(hosts, hosts.front()));
}

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace stepcast::executor
