#include "executor/cuda/requirements.hpp"

#include <fmt/format.h>

#include "executor/cuda/handles.hpp"
#include "kernels/cuda/architectures.hpp"

namespace stepcast::executor {
namespace {

/// The first that can order the launches of several communicators. cmake/Backends.cmake asks for the same.
constexpr int least_nccl_minor = 26;

std::string nccl_name(int code) {
  const int major_unit = code < 10000 ? 1000 : 10000;  // The code grew a digit with 2.9.
  return fmt::format("{}.{}.{}", code / major_unit, code % major_unit / 100, code % 100);
}

}  // namespace

void require_recent_nccl() {
  int code = 0;
  check(ncclGetVersion(&code), "ncclGetVersion");
  if (code >= NCCL_VERSION(2, least_nccl_minor, 0)) return;
  throw MachineError(
      fmt::format("NCCL {} was loaded, and the cuda back end needs 2.{} or later; put a newer libnccl.so.2 first in "
                  "LD_LIBRARY_PATH",
                  nccl_name(code), least_nccl_minor));
}

void require_kernels_for(const cudaDeviceProp& properties) {
  const cudaError_t status = kernels::cuda::find_kernel_image();
  if (status != cudaErrorNoKernelImageForDevice && status != cudaErrorInvalidDeviceFunction)
    return check(status, "loading the kernels");
  const int architecture = 10 * properties.major + properties.minor;
  constexpr int oldest_of_cuda_13 = 75;
  throw MachineError(fmt::format(
      "the {0} is sm_{1}, and this build has kernels for sm_{2}; build again with -DCMAKE_CUDA_ARCHITECTURES={1}{3}",
      properties.name, architecture, fmt::join(kernels::cuda::compiled_architectures(), ", sm_"),
      architecture < oldest_of_cuda_13 ? " and CUDA 12" : ""));
}

}  // namespace stepcast::executor
