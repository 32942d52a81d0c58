#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "executor/device/device.hpp"
#include "executor/network/network.hpp"
#include "stepcast/executor.hpp"

namespace stepcast::testing {

// Trials that run on any device, so that the CPU, the fake GPU and a real one all face the same. All ranks call each.
// Those that return a text return what was wrong, or nothing.

/// Every kind of collective among all ranks, in place and out of place, on inputs whose sums are exact.
std::string try_collectives(executor::Network& network, executor::Device& device);

/// Each tiled kernel against the CPU's, for so many random formats and alignments.
std::string try_kernels(executor::Device& device, unsigned count);

/// Whether two files have the same bytes, and any at all.
bool same_bytes(const std::filesystem::path& left, const std::filesystem::path& right);

struct LibraryTrial {
  std::vector<std::string> settings;
  bool holds_tensors = false;
  bool mixes_types = false;  ///< One of the fp16 model's parameters is fp32.
};
std::vector<LibraryTrial> library_trials();

/// The operations on the caller's memory that a trial of the library needs.
struct CallerMemory {
  std::function<void*(std::size_t bytes)> allocate;
  std::function<void(void* to, const void* from, std::size_t bytes)> copy;
  void* stream = nullptr;
};

using OpenOptimizer = std::function<std::unique_ptr<DistributedOptimizer::Trainer>(
    const std::vector<DistributedOptimizer::Parameter>&, const DistributedOptimizer::Options&)>;

/// Trains through the library against a float64 reference: two groups, mixed types, a frozen tensor, a missing
/// gradient, accumulation, a changing rate, an overflow under a dynamic loss scale, and a checkpoint to return to.
std::string try_library(const LibraryTrial& trial, int rank, int ranks, const OpenOptimizer& open,
                        const CallerMemory& memory, const std::filesystem::path& checkpoint);

using OpenDevice = std::function<std::unique_ptr<executor::Device>(executor::Network&)>;

/// `try_library` on a thread for each rank, with the caller's tensors on the host. This one is called once.
std::string try_library_on_threads(const LibraryTrial& trial, int ranks, const OpenDevice& open_device);
/// The calls of a HostFramework, on a device whose memory is the host's.
std::string try_framework_on_threads(int ranks, const OpenDevice& open_device);

}  // namespace stepcast::testing
