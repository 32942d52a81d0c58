#pragma once

#include <memory>
#include <optional>
#include <string>

#include "executor/device/device.hpp"
#include "executor/network/network.hpp"

namespace stepcast::executor {

// Defined only in a build with CUDA; run/backend.hpp serves every build.

std::optional<std::string> why_no_gpu();

/// Makes the GPU the calling thread's current one. All ranks must call it.
std::unique_ptr<Device> open_cuda_device(Network& network, GpuChoice gpu, std::shared_ptr<CompiledKernels> compiled);

}  // namespace stepcast::executor
