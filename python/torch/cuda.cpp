#include <nanobind/nanobind.h>

#include "executor/cuda/cuda_device.hpp"
#include "open_gpu.hpp"

namespace stepcast::python {
namespace {

std::unique_ptr<executor::Device> open_gpu(executor::Network& network) {
  executor::together(network, [] {
    if (const auto reason = executor::why_no_gpu()) throw MachineError(*reason);
  });
  return executor::open_cuda_device(network, executor::GpuChoice::current,
                                    std::make_shared<executor::CompiledKernels>());
}

}  // namespace
}  // namespace stepcast::python

// NOLINTNEXTLINE(performance-unnecessary-value-param): the signature is nanobind's.
NB_MODULE(_cuda, module) {
  const stepcast::python::OpenGpu open = stepcast::python::open_gpu;
  module.attr("open_gpu") = nanobind::capsule(reinterpret_cast<void*>(open));
}
