#pragma once

#include "executor/device/load.hpp"

namespace stepcast::executor {

/// A CopyLoad or a Gemm. The Gemm is in fp32, whatever its types, and uses the system's BLAS if the build found one.
void run_load_on_cpu(const Load& load, const LoadScratch& scratch, int threads);

}  // namespace stepcast::executor
