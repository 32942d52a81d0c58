#pragma once

#include <cuda_runtime_api.h>

#include <vector>

namespace stepcast::kernels::cuda {

/// Those that the kernels were compiled for: 90 for sm_90.
std::vector<int> compiled_architectures();

/// Asks the driver whether the current GPU can run the kernels, without starting one.
cudaError_t find_kernel_image();

}  // namespace stepcast::kernels::cuda
