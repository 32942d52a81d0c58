#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>

namespace stepcast::testing::fake {

// A stand-in for the CUDA runtime and NCCL, linked in their place, so that the CUDA back end's own code runs without
// a GPU. Each rank is a thread. Work runs at once on the CPU, but the rules of stream capture and of non-blocking
// communicators are enforced.

struct Totals {
  std::atomic<int> live_objects = 0;  ///< Allocations, streams, events, graphs and communicators.
  std::atomic<int> broken_rules = 0;
  std::atomic<int> aborts = 0;
  std::atomic<int> registrations = 0;
  std::atomic<bool> stalls = false;  ///< Every event reads as not reached, until a communicator is aborted.
};
Totals& totals();

struct RankState {
  std::int64_t calls = 0;         ///< Of those that can fail.
  std::int64_t failing_call = 0;  ///< Counted from 1; 0 for none.
  std::int64_t allocated_bytes = 0;
  std::int64_t creations = 0;
  int nccl_version = 22602;
  int architecture = 90;  ///< The fake has no kernels for one below 80.
  std::string host = "fake-host";
};
RankState& this_rank();

// For the two halves of the fake.

/// Counts a call.
bool fails();
void note_created();
bool is_capturing(cudaStream_t stream);
/// Runs the work, or keeps it for the graph being captured. Work that returns false has failed.
cudaError_t submit(cudaStream_t stream, std::function<bool()> work);
/// While NCCL's thread has yet to launch on a stream, nothing else may use it.
void set_launch_pending(cudaStream_t stream, bool pending);

}  // namespace stepcast::testing::fake
