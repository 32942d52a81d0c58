#include "sim/engine/simulator.hpp"
#include "tuner/axis.hpp"

namespace stepcast {

std::vector<Axis> optimizer_axes(const Job& job, const Cluster& cluster) {
  const auto own = job.optimizer.kind->axes;
  std::vector<Axis> axes = own != nullptr ? own(job, cluster.gpus_per_node()) : std::vector<Axis>();
  if (job.cluster.gpus == 1) return axes;
  axes.push_back({.key = "env.NCCL_MAX_NCHANNELS", .values = {"4", "8", "16", Value()}, .reach = Reach::environment});
  if (job.env.cuda_device_max_connections && !needs_single_queue(job, cluster.gpu())) {
    axes.push_back({.key = "env.CUDA_DEVICE_MAX_CONNECTIONS", .values = {Value()}, .reach = Reach::environment});
  }
  return axes;
}

std::vector<Axis> arithmetic_axes(const Job& job) {
  const auto own = job.optimizer.kind->arithmetic_axes;
  return own != nullptr ? own(job) : std::vector<Axis>();
}

}  // namespace stepcast
