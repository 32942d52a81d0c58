#pragma once

namespace stepcast {

/// How many times as long a pass of unknown kernels takes, on any GPU, while collectives hold this part of its SMs.
/// With 0, they hold what one of NCCL's usually does.
double slowdown_of_a_pass(double held_sm_share);

}  // namespace stepcast
