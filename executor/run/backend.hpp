#pragma once

#include <memory>
#include <optional>
#include <string>

#include "executor/device/device.hpp"
#include "executor/network/network.hpp"

namespace stepcast::executor {

enum class Backend { cpu, cuda };

constexpr const char* name_of(Backend backend) { return backend == Backend::cpu ? "cpu" : "cuda"; }

/// Why this build or this machine cannot use the CUDA back end, or nothing if it can.
std::optional<std::string> why_no_cuda();

/// All ranks must call it, and the network must outlive the device.
std::unique_ptr<Device> open_device(
    Backend backend, Network& network, GpuChoice gpu = GpuChoice::in_turn,
    const std::shared_ptr<CompiledKernels>& compiled = std::make_shared<CompiledKernels>());

}  // namespace stepcast::executor
