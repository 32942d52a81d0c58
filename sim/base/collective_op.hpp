#pragma once

#include <array>
#include <string_view>

namespace stepcast {

/// In `sendrecv`, every member sends to the next one and receives from the one before.
enum class CollectiveOp { all_reduce, reduce_scatter, all_gather, alltoall, sendrecv, broadcast };

constexpr std::string_view name_of(CollectiveOp op) {
  constexpr std::array names{"all_reduce", "reduce_scatter", "all_gather", "alltoall", "sendrecv", "broadcast"};
  return names[static_cast<int>(op)];
}

}  // namespace stepcast
