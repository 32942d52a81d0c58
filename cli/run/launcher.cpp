#include "cli/run/launcher.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <utility>

#include "cli/run/rank_notes.hpp"
#include "cli/run/watchdog.hpp"
#include "sim/base/errors.hpp"
#include "sim/base/text.hpp"

namespace stepcast::cli {
namespace {

constexpr int not_started_status = 127;
constexpr int signal_status = 128;
constexpr int launched_check_status = 4;
constexpr int launched_stop_status = 5;
constexpr const char* launched_variable = "STEPCAST_LAUNCHED";

bool is_launched() { return std::getenv(launched_variable) != nullptr; }

/// With these, mpiexec and its ranks would join the launcher that started this process.
void leave_outer_launcher() {
  std::vector<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) names.emplace_back(split(*entry, '=').front());
  for (const std::string& name : names) {
    if (name.starts_with("PMI_") ||
        (name.starts_with("PMIX_") && !name.starts_with("PMIX_MCA_") && name != "PMIX_INSTALL_PREFIX"))
      ::unsetenv(name.c_str());
  }
}

/// Open MPI takes its options from the environment too, where another MPI ignores them. The user's own values stay.
void configure_open_mpi() {
  const auto prefer = [](const char* name, const char* value) { ::setenv(name, value, 0); };
  if (::geteuid() == 0) {
    prefer("OMPI_ALLOW_RUN_AS_ROOT", "1");
    prefer("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
  }
  // Shared memory alone: probing the network cards takes longer than a small run.
  prefer("OMPI_MCA_pml", "ob1");
  prefer("OMPI_MCA_btl", "self,vader");
  if (STEPCAST_OPEN_MPI_MAJOR >= 5) {
    prefer("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe");
    prefer("PRTE_MCA_hwloc_default_binding_policy", "none");
    prefer("PRTE_MCA_ras", "^slurm");
    return;
  }
  prefer("OMPI_MCA_rmaps_base_oversubscribe", "1");
  prefer("OMPI_MCA_hwloc_base_binding_policy", "none");
  prefer("OMPI_MCA_ras", "^slurm");
  prefer("OMPI_MCA_plm", "isolated");
  prefer("OMPI_MCA_orte_execute_quiet", "1");
  prefer("OMPI_MCA_btl_vader_single_copy_mechanism", "none");  // Containers often forbid it.
}

[[noreturn]] void become_mpiexec(std::vector<std::string> words, bool ranks_save) {
  ::prctl(PR_SET_PDEATHSIG, SIGINT);
  // Out of the terminal's reach: Ctrl-C and our own signal together would make mpiexec abandon its ranks.
  ::setpgid(0, 0);
  ::dup2(::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  // Slurm sends SIGTERM to every process, and mpiexec would answer it by killing its ranks a second later.
  sigset_t held;
  sigemptyset(&held);
  if (ranks_save) sigaddset(&held, SIGTERM);
  ::sigprocmask(SIG_SETMASK, &held, nullptr);
  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);
  ::execvp(argv.front(), argv.data());
  ::_exit(not_started_status);
}

/// Returns the status as a shell would, or that of the first signal that asked this process to end.
int await(pid_t child, const sigset_t& signals, bool ranks_save) {
  int asked = 0;
  int passed_on = 0;
  int status = 0;
  while (::waitpid(child, &status, WNOHANG) == 0) {
    const timespec a_while{.tv_sec = 1};  // Another thread may have taken the SIGCHLD.
    const int signal = ::sigtimedwait(&signals, nullptr, &a_while);
    if (signal <= 0 || signal == SIGCHLD) continue;
    if (asked == 0) asked = signal;
    // mpiexec hands SIGUSR1 and SIGUSR2 to its ranks. On SIGINT it sends them SIGTERM, which would make them save.
    const int wanted = !ranks_save ? SIGINT : is_interrupt(signal) ? SIGUSR2 : SIGUSR1;
    if (!is_interrupt(passed_on) && std::exchange(passed_on, wanted) != wanted) ::kill(child, wanted);
  }
  if (asked != 0) std::exit(signal_status + asked);
  return WIFEXITED(status) ? WEXITSTATUS(status) : signal_status + WTERMSIG(status);
}

}  // namespace

int check_failure_status() { return is_launched() ? launched_check_status : 1; }

int stopped_status() { return is_launched() ? launched_stop_status : signal_status + SIGTERM; }

void launch_ranks(int ranks, const std::vector<std::string>& words, bool save) {
  const std::string mpiexec = std::filesystem::exists(STEPCAST_MPIEXEC) ? STEPCAST_MPIEXEC : "mpiexec";
  std::vector<std::string> command{mpiexec, "-n", std::to_string(ranks),
                                   std::filesystem::read_symlink("/proc/self/exe")};
  command.insert(command.end(), words.begin(), words.end());
  leave_outer_launcher();
  configure_open_mpi();
  const RankNotes notes = RankNotes::create();
  ::setenv(launched_variable, "1", 1);

  sigset_t signals = ending_signals();
  sigaddset(&signals, SIGCHLD);
  std::signal(SIGCHLD, SIG_DFL);
  ::sigprocmask(SIG_BLOCK, &signals, nullptr);
  const pid_t child = ::fork();
  if (child < 0) throw MachineError(fmt::format("the ranks cannot be started: {}", std::strerror(errno)));
  if (child == 0) become_mpiexec(command, save);

  const int status = await(child, signals, save);
  for (int rank = 0; rank < ranks; ++rank) {
    const std::string last = notes.read(rank);
    if (!last.empty())
      fmt::print(stderr, "error: rank {} ended without a word; last collective: {}, as last seen\n", rank,
                 printable(last));
  }
  if (status == 0 || status == 2 || status == 3) std::exit(status);  // The ranks have said why.
  if (status == launched_check_status) std::exit(1);
  if (status == launched_stop_status) std::exit(signal_status + SIGTERM);
  if (status == not_started_status) {
    throw MachineError(fmt::format("--ranks needs {}, which cannot be started; install it (openmpi-bin)", mpiexec));
  }
  if (status > signal_status) {
    throw MachineError(fmt::format("a rank died of signal {} ({}), which ended the others", status - signal_status,
                                   ::strsignal(status - signal_status)));
  }
  throw MachineError(fmt::format("{0} failed with status {1}; to see why, run `{0} -n {2} stepcast run ...` yourself",
                                 mpiexec, status, ranks));
}

}  // namespace stepcast::cli
