#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "executor/network/network.hpp"

namespace stepcast::executor {

std::string processor_name();

/// Those that this thread may run on, which Slurm, a container or taskset can make fewer than the machine's. Ascending.
std::vector<int> allowed_cores();

/// Whether any ranks must take turns on a core, because their host or their binding gives them too few. All ranks must
/// call it.
bool ranks_share_cores(Network& network);

/// What the machine can still give without swapping, within the limit of this process's control group.
std::int64_t available_host_bytes();

/// Asks for huge pages, for memory that has not been written yet.
void prefer_huge_pages(void* address, std::int64_t bytes);

struct Unmap {
  std::size_t bytes = 0;
  void operator()(void* address) const;
};
using HostPages = std::unique_ptr<void, Unmap>;

/// Zeros, in huge pages where the system allows. Throws a MachineError.
HostPages map_pages(std::int64_t bytes);

}  // namespace stepcast::executor
