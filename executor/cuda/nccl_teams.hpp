#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "executor/cuda/handles.hpp"
#include "executor/device/exchange.hpp"
#include "executor/network/network.hpp"

namespace stepcast::executor {

/// One rank's NCCL communicators. They are non-blocking: no call can hang, so aborting them is always safe.
class NcclTeams {
 public:
  explicit NcclTeams(Network& network) : network_(network) {}
  NcclTeams(const NcclTeams&) = delete;
  NcclTeams& operator=(const NcclTeams&) = delete;
  /// Aborts whatever `close` has not ended.
  ~NcclTeams();

  /// Memory from ncclMemAlloc, which a registered call may use.
  void add_registrable(std::span<std::byte> memory) { registrable_.push_back(memory); }
  Team add(const TeamSpec& spec);
  PreparedExchange prepare(Exchange exchange);
  void replace_calls(PreparedExchange exchange, const Exchange& calls);
  /// Returns once NCCL has queued the exchange. One that is `captured` in a graph cannot be followed.
  void launch(PreparedExchange exchange, cudaStream_t stream, bool captured);
  /// Stands for the exchanges of a graph. Nothing where there are no communicators.
  std::optional<PreparedExchange> prepare_graph();
  /// The graph has just been launched on the stream.
  void follow_graph(PreparedExchange graph, cudaStream_t stream);
  /// Throws if a communicator has met a network error, which would leave its kernels waiting for ever.
  void check_health() const;
  /// Ends the communicators in order. Only when no work is queued.
  void close() noexcept;

  /// The earliest exchange that is queued and not done, or else the latest. Safe from any thread.
  std::string last_collective() const;
  /// That earliest one's place among all launches. Safe from any thread, and it throws as `check_health` does.
  std::optional<std::int64_t> oldest_open_launch() const;
  /// Safe from any thread, once the network is interrupted. All later calls on the communicators fail.
  void abort() noexcept;

 private:
  struct TeamState {
    ncclComm_t communicator = nullptr;
    int index = 0;
    int size = 0;
    std::set<const std::byte*> registered;
  };
  struct Prepared {
    Exchange exchange;
    std::vector<ncclRedOp_t> operators;  ///< One for each collective.
    OwnedEvent done;
    std::int64_t launch_number = 0;  ///< 0 before the first.
  };

  ncclUniqueId share_id(RankGroup members);
  void await(ncclComm_t communicator, const char* call);
  PreparedExchange keep(Prepared prepared);
  void count_launch(Prepared& prepared);
  const Prepared* earliest_open() const;
  void require_unaborted() const;
  void register_memory(TeamState& team, const void* address);

  Network& network_;
  std::vector<std::span<std::byte>> registrable_;
  std::deque<TeamState> teams_;
  mutable std::timed_mutex
      calling_;  ///< Held during a step's calls on the communicators, which an abort must not meet.
  std::atomic<bool> aborted_ = false;
  mutable std::mutex mutex_;  ///< Guards the list of exchanges and their launch numbers.
  std::deque<Prepared> exchanges_;
  std::int64_t launches_ = 0;
};

}  // namespace stepcast::executor
