#include "sim/cost/pass_slowdown.hpp"

#include <algorithm>
#include <cmath>

#include "sim/cost/kernel_cost.hpp"

namespace stepcast {

double slowdown_of_a_pass(double held_sm_share) {
  // The GPUs in use have from 80 to about 150, and the share matters more than the count.
  constexpr int sms = 120;
  constexpr double usual_share = 16.0 / 108;  // 16 channels on an A100.
  const KernelCost cost({.sm_count = sms, .memory_bytes_per_second = 1}, {}, fitted_constants());
  const double share = held_sm_share > 0 ? held_sm_share : usual_share;
  return cost.slowdown(cost.price(TimedWork{1}), {.sms = std::max(1, static_cast<int>(std::lround(share * sms)))});
}

}  // namespace stepcast
