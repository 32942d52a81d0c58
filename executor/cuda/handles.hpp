#pragma once

#include <cuda_runtime_api.h>
#include <fmt/core.h>
#include <nccl.h>

#include <memory>
#include <type_traits>

#include "sim/base/errors.hpp"

namespace stepcast::executor {

inline void check(cudaError_t status, const char* call) {
  if (status != cudaSuccess) throw MachineError(fmt::format("{} failed: {}", call, cudaGetErrorString(status)));
}

/// A call on a non-blocking communicator may still be in progress.
inline void check(ncclResult_t status, const char* call) {
  if (status == ncclSuccess || status == ncclInProgress) return;
  throw MachineError(fmt::format("{} failed: {} {}", call, ncclGetErrorString(status), ncclGetLastError(nullptr)));
}

template <auto Destroy>
struct Destroyer {
  template <class Object>
  void operator()(Object* object) const {
    Destroy(object);
  }
};

template <class Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

using OwnedStream = Owned<cudaStream_t, cudaStreamDestroy>;
using OwnedEvent = Owned<cudaEvent_t, cudaEventDestroy>;
using OwnedGraph = Owned<cudaGraph_t, cudaGraphDestroy>;
using OwnedExecutable = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;
using OwnedMemory = Owned<void*, cudaFree>;
using OwnedNcclMemory = Owned<void*, ncclMemFree>;

inline OwnedEvent make_event(bool timed) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, timed ? cudaEventDefault : cudaEventDisableTiming), "cudaEventCreate");
  return OwnedEvent(event);
}

}  // namespace stepcast::executor
