#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "executor/device/exchange.hpp"
#include "executor/device/load.hpp"
#include "kernels/launch.hpp"

namespace stepcast::executor {

// A device's own handles, which are not the plan's.
enum class Stream : int { main };
enum class Event : int {};
enum class Graph : int {};

enum class GpuChoice {
  in_turn,  ///< A host's ranks take its GPUs one after another.
  current,  ///< The calling thread's.
};

struct DeviceInfo {
  std::string name;
  bool is_shared = false;            ///< Ranks take turns on it, so its times mean nothing.
  std::int64_t available_bytes = 0;  ///< This rank's share of the free memory.
  bool is_cpu = false;
  int sm_count = 1;
  int compute_capability = 0;  ///< Ten times the major version plus the minor.
  bool shares_cores = false;   ///< A GPU is shared only in that the ranks take turns on the cores that drive it.

  /// What the ranks of a shared device take turns on.
  const char* shared_part() const { return is_cpu || shares_cores ? "core" : "GPU"; }
};

/// What the runner needs of a back end: CUDA's model of streams and events, and NCCL's of collectives. A device owns
/// all that it hands out until it is destroyed. Any call may throw a MachineError, after which only `last_collective`
/// and the destructor may be used. Every wait keeps to the network's timeout.
class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  virtual DeviceInfo info() const = 0;

  /// Zeros, aligned for any access. Collectives on `registered` memory skip their staging copies.
  virtual void* allocate(std::int64_t bytes, bool registered) = 0;
  // These two follow the work of the main stream, and return when the copy is complete.
  virtual void upload(void* to, std::span<const std::byte> from) = 0;
  virtual void download(std::span<std::byte> to, const void* from) = 0;
  /// Follows the work of `stream` alone.
  virtual void download_after(Stream stream, std::span<std::byte> to, const void* from) = 0;

  virtual Stream add_stream() = 0;
  /// Only a `timed` event may be given to `seconds_between`.
  virtual Event add_event(bool timed) = 0;
  /// All members must add their communicators in the same order.
  virtual Team add_team(const TeamSpec& spec) = 0;
  virtual PreparedExchange prepare(Exchange exchange) = 0;
  /// Gives an exchange that is not queued other calls on the same team, all of them transfers, all-gathers or
  /// broadcasts.
  virtual void replace_calls(PreparedExchange prepared, const Exchange& exchange) = 0;
  /// Nothing where the device has no kernel for it, which only a Gemm or an Attention can meet.
  virtual std::optional<PreparedLoad> prepare_load(const Load& load, const LoadScratch& scratch) = 0;

  // These queue work, and allocate nothing once a step has been through them.
  virtual void launch(const kernels::Launch& launch, Stream stream) = 0;
  virtual void exchange(PreparedExchange exchange, Stream stream) = 0;
  virtual void run_load(PreparedLoad load, Stream stream) = 0;
  virtual void record(Event event, Stream stream) = 0;
  virtual void wait(Event event, Stream stream) = 0;

  // The same two for a stream of the library's caller: a cudaStream_t, or on the CPU the calling thread.
  virtual void record_on_caller(Event event, void* stream) = 0;
  virtual void wait_on_caller(Event event, void* stream) = 0;

  /// Blocks until the stream has done all that it was given.
  virtual void finish(Stream stream) = 0;
  virtual void finish_all() = 0;
  virtual double seconds_between(Event earlier, Event later) = 0;

  /// From here on, work is kept and not run. Another stream must first wait for the main one, and the main one
  /// must wait for it before `end_capture`.
  virtual void begin_capture() = 0;
  virtual Graph end_capture() = 0;
  /// Queues the kept work on the main stream.
  virtual void replay(Graph graph) = 0;

  /// The name of the exchange that the rank is in, or was in last; empty before the first. Safe from any thread.
  virtual std::string last_collective() const = 0;

  // For a watchdog's thread, on a device whose exchanges run while the rank makes no call.

  /// A number of the earliest exchange that is queued and not done, which no later one has.
  virtual std::optional<std::int64_t> oldest_open_exchange() { return std::nullopt; }
  /// Ends all exchanges, so that the streams run on. The network must have been interrupted.
  virtual void abort_exchanges() noexcept {}
};

/// What libraries have compiled at run time. Devices that are opened in turn on one GPU share it, and so compile once.
struct CompiledKernels {
  std::map<std::string, std::shared_ptr<void>> by_name;
};

}  // namespace stepcast::executor
