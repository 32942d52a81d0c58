#pragma once

#include <algorithm>
#include <numeric>

#include "sim/base/rank_group.hpp"

namespace stepcast {

/// The size of the largest groups that split `replicas` evenly and never straddle nodes.
constexpr int replicas_within_node(GroupShape replicas, int gpus_per_node) {
  const int room = std::max(1, gpus_per_node / replicas.stride);
  return replicas.size <= room ? replicas.size : std::gcd(room, replicas.size);
}

}  // namespace stepcast
