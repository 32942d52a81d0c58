#include "sim/cluster/gpu.hpp"

#include <array>

namespace stepcast {

double peak_fp32_flops(const Gpu& gpu, bool tf32) {
  if (tf32) return gpu.fp32_flops;
  if (gpu.plain_fp32_flops > 0) return gpu.plain_fp32_flops;
  // From the data sheets of the V100, A100, H100 and B200.
  constexpr std::array plain_shares{1.0, 19.5 / 156, 66.9 / 494.7, 75.0 / 1100};
  return gpu.fp32_flops * plain_shares.at(static_cast<std::size_t>(gpu.generation));
}

}  // namespace stepcast
