#include "executor/device/host.hpp"

#include <fmt/format.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <filesystem>
#include <fstream>
#include <limits>
#include <optional>
#include <thread>

#include "sim/base/errors.hpp"
#include "sim/base/text.hpp"
#include "sim/base/units.hpp"

namespace stepcast::executor {
namespace {

/// The rest of the file's first line that starts with `prefix`.
std::string line_after(const std::filesystem::path& path, std::string_view prefix) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(prefix)) return std::string(trim(std::string_view(line).substr(prefix.size())));
  }
  return {};
}

}  // namespace

std::string processor_name() {
  const std::string line = line_after("/proc/cpuinfo", "model name");
  return line.empty() ? "CPU" : std::string(trim(std::string_view(line).substr(1)));
}

std::vector<int> allowed_cores() {
  cpu_set_t allowed{};
  const bool known = ::sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  const int count = known ? CPU_SETSIZE : static_cast<int>(std::max(1U, std::thread::hardware_concurrency()));
  std::vector<int> cores;
  for (int core = 0; core < count; ++core) {
    if (!known || CPU_ISSET(core, &allowed)) cores.push_back(core);
  }
  return cores;
}

std::int64_t available_host_bytes() {
  const std::string meminfo = line_after("/proc/meminfo", "MemAvailable:");
  const auto kibibytes = parse_integer(split(meminfo, ' ').front());
  std::int64_t available = kibibytes ? *kibibytes * 1024 : std::numeric_limits<std::int64_t>::max();
  // Slurm and containers set their limit on this process's group or on one above it.
  for (std::filesystem::path group = line_after("/proc/self/cgroup", "0::/");; group = group.parent_path()) {
    if (const auto limit = parse_integer(line_after("/sys/fs/cgroup" / group / "memory.max", ""))) {
      available = std::min(available, *limit);
    }
    if (group.empty()) return available;
  }
}

void prefer_huge_pages(void* address, std::int64_t bytes) {
  const std::int64_t page_bytes = ::sysconf(_SC_PAGESIZE);
  const auto start = std::bit_cast<std::intptr_t>(address);
  const std::int64_t skipped = round_up(start, page_bytes) - start;
  if (bytes > skipped) ::madvise(static_cast<std::byte*>(address) + skipped, bytes - skipped, MADV_HUGEPAGE);
}

void Unmap::operator()(void* address) const { ::munmap(address, bytes); }

HostPages map_pages(std::int64_t bytes) {
  const auto size = static_cast<std::size_t>(std::max<std::int64_t>(bytes, 1));
  void* address = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) throw MachineError(fmt::format("the host cannot allocate {}", format_bytes(bytes)));
  prefer_huge_pages(address, bytes);
  return {address, Unmap{size}};
}

bool ranks_share_cores(Network& network) {
  const std::vector<int> cores = allowed_cores();
  const int neighbours = sharing_of(network, host_name()).count;
  const int rivals = sharing_of(network, fmt::format("{} {}", host_name(), fmt::join(cores, ","))).count;
  const bool shares = neighbours > static_cast<int>(std::thread::hardware_concurrency()) || rivals > std::ssize(cores);
  return sharing_of(network, shares ? "shares" : "alone").count < network.size() || shares;
}

}  // namespace stepcast::executor
