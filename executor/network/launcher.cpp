#include "executor/network/launcher.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "sim/base/text.hpp"

namespace stepcast::executor {
namespace {

bool is_set(const char* name) { return std::getenv(name) != nullptr; }

std::optional<std::int64_t> integer_variable(const char* name) {
  const char* text = std::getenv(name);
  return text != nullptr ? parse_integer(text) : std::nullopt;
}

/// False only for a process that is known to have no controlling terminal.
bool may_have_terminal(std::int64_t process) {
  std::string line;
  if (!std::getline(std::ifstream(fmt::format("/proc/{}/stat", process)), line)) return true;
  constexpr std::size_t terminal_field = 5;  // From the end of the program's name, which may hold spaces.
  const std::vector<std::string_view> fields = split(std::string_view(line).substr(line.rfind(')')), ' ');
  return fields.size() <= terminal_field || fields[terminal_field] != "0";
}

/// A command that is typed in the shell of `srun --pty` inherits the variables of that step without being one of its
/// tasks. The tasks of a further srun inherit SLURM_PTY_PORT in turn, but no terminal.
bool is_in_slurm_shell() {
  if (!is_set("SLURM_PTY_PORT")) return false;
  const auto task = integer_variable("SLURM_TASK_PID");
  return !task || (*task != ::getpid() && may_have_terminal(*task));
}

}  // namespace

Launched launched_for_mpi() {
  // MPICH's mpiexec sets PMI_SIZE as srun does, and MPI_LOCALNRANKS besides.
  const bool by_mpiexec = is_set("OMPI_COMM_WORLD_SIZE") || is_set("MPI_LOCALNRANKS");
  if (!by_mpiexec && is_in_slurm_shell()) return {};
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (is_set(name)) return {static_cast<int>(integer_variable(name).value_or(1)), name};
  }
  return {};
}

Launched launched_processes() {
  // The innermost launcher counts: srun often starts one torchrun on each node.
  const auto count = integer_variable("WORLD_SIZE");
  return count ? Launched{static_cast<int>(*count), "WORLD_SIZE"} : launched_for_mpi();
}

}  // namespace stepcast::executor
