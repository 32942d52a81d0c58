#include "executor/run/backend.hpp"

#include "executor/cpu/cpu_device.hpp"
#include "executor/cuda/cuda_device.hpp"

namespace stepcast::executor {

std::optional<std::string> why_no_cuda() {
#ifdef STEPCAST_HAS_CUDA
  return why_no_gpu();
#else
  return "this build has no CUDA back end; install the CUDA Toolkit and NCCL 2.26 or later and build again, or use the "
         "cpu back end";
#endif
}

std::unique_ptr<Device> open_device(Backend backend, Network& network, [[maybe_unused]] GpuChoice gpu,
                                    [[maybe_unused]] const std::shared_ptr<CompiledKernels>& compiled) {
  if (backend == Backend::cpu) return open_cpu_device(network);
  together(network, [] {
    if (const auto reason = why_no_cuda()) throw MachineError(*reason);
  });
#ifdef STEPCAST_HAS_CUDA
  return open_cuda_device(network, gpu, compiled);
#else
  return nullptr;
#endif
}

}  // namespace stepcast::executor
