#pragma once

#include <memory>

#include "executor/device/device.hpp"
#include "executor/network/network.hpp"

namespace stepcast::python {

/// What the CUDA module hands to the other in a capsule.
using OpenGpu = std::unique_ptr<executor::Device> (*)(executor::Network&);

}  // namespace stepcast::python
