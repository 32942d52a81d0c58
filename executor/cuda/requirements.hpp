#pragma once

#include <cuda_runtime_api.h>

namespace stepcast::executor {

// Each throws a MachineError that says what to install or how to build.

/// The NCCL that was loaded may be older than the one that the build saw.
void require_recent_nccl();
/// For the calling thread's current GPU, which `properties` describes.
void require_kernels_for(const cudaDeviceProp& properties);

}  // namespace stepcast::executor
