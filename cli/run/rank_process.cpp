#include "cli/run/rank_process.hpp"

#include <fmt/core.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <cstdio>

#include "cli/common/load.hpp"
#include "cli/run/launcher.hpp"
#include "executor/network/launcher.hpp"
#include "executor/network/mpi_network.hpp"
#include "executor/network/thread_network.hpp"
#include "executor/run/environment.hpp"
#include "executor/run/placement.hpp"
#include "sim/base/text.hpp"

namespace stepcast::cli {
namespace {

using executor::Backend;

/// The watchdog allows this much more than the timeout, so that a wait that times out can say what it waited for.
constexpr double grace_seconds = 10;

/// Comes before MPI and any thread: MPI_Init may start CUDA, which reads its variables once.
EarlyDraft read_and_apply(const Arguments& arguments) {
  try {
    JobDraft draft = load_draft(arguments);
    executor::apply_environment(draft);
    return draft;
  } catch (const InputError& error) {
    return error;
  }
}

}  // namespace

const JobDraft& RankProcess::draft() const {
  if (const auto* error = std::get_if<InputError>(&draft_)) throw InputError(*error);
  return std::get<JobDraft>(draft_);
}

void RankProcess::run(int ranks, const Body& body) {
  try {
    join(ranks);
    body(*this);
  } catch (const CheckFailure& failure) {
    end_together(check_failure_status(), failure);
  } catch (const InputError& error) {
    end_together(2, error);
  } catch (const executor::SharedMachineError& error) {
    end_together(3, error);
  } catch (const std::exception& error) {
    end_alone(error);
  }
  leave();
}

void RankProcess::expect(const char* activity) {
  activity != nullptr ? watchdog_.expect(activity, flags_.timeout_seconds + grace_seconds) : watchdog_.expect_nothing();
}

void RankProcess::join(int ranks) {
  if (ranks > 1) {
    ::prctl(PR_SET_PDEATHSIG, SIGTERM);
    expect("the start of MPI");
    executor::start_mpi();
  }
  network_ = ranks > 1 ? executor::make_mpi_network(flags_.timeout_seconds) : executor::make_lone_network();
  network_->set_timeout_seconds(flags_.timeout_seconds);
  executor::number_by_host(network_);
  watchdog_.watch(network_.get(), nullptr);
  watchdog_.expect_nothing();
  if (network_->size() != ranks) {
    throw InputError(
        fmt::format("{} tasks were started, but MPI sees {}; use `srun --mpi=pmix`, or the mpirun of "
                    "the MPI that stepcast was built with",
                    ranks, network_->size()));
  }
  if (flags_.ranks && *flags_.ranks != ranks) {
    throw InputError(
        fmt::format("--ranks is {}, but the launcher started {}; leave --ranks out", *flags_.ranks, ranks));
  }
}

Backend RankProcess::agree_on_backend() {
  const Backend own = flags_.backend ? *flags_.backend : executor::why_no_cuda() ? Backend::cpu : Backend::cuda;
  return executor::broadcast(*network_, name_of(own)) == name_of(Backend::cpu) ? Backend::cpu : Backend::cuda;
}

executor::Device& RankProcess::open_device(Backend backend) {
  device_ = executor::open_device(backend, *network_);
  watchdog_.watch(network_.get(), device_.get());
  return *device_;
}

executor::Machine RankProcess::machine(const std::function<void()>& on_activity) {
  return {*network_, agree_on_backend(), [this, on_activity](const char* activity) {
            expect(activity);
            if (speaks()) on_activity();
          }};
}

void RankProcess::leave() {
  std::fflush(stdout);
  expect("closing the communicators");
  watchdog_.watch(nullptr, nullptr);
  device_.reset();
  network_.reset();
  if (executor::mpi_is_running()) executor::finish_mpi();
}

/// Every rank has the same error, so one says it.
void RankProcess::end_together(int status, const std::exception& error) {
  if (network_ != nullptr && network_->interrupted()) end_alone(error);
  if (network_ == nullptr || network_->rank() == 0)
    std::fprintf(stderr, "error: %s\n", printable(error.what()).c_str());
  leave();
  ::_exit(status);
}

void RankProcess::end_stopped(const std::string& reason) { end_together(stopped_status(), MachineError(reason)); }

/// The peers cannot be told. The launcher ends them, or their own timeouts do.
void RankProcess::end_alone(const std::exception& error) {
  watchdog_.report(error.what());
  watchdog_.watch(nullptr, nullptr);
  watchdog_.expect("aborting", grace_seconds);
  if (network_ != nullptr) network_->give_up();
  device_.reset();
  ::_exit(watchdog_.exit_status());
}

void run_on_ranks(const std::string& command, const Arguments& arguments,
                  const std::function<void(const JobDraft&, int ranks)>& check_input, const RankProcess::Body& body) {
  const LaunchFlags flags = read_launch_flags(arguments);
  std::signal(SIGXFSZ, SIG_IGN);  // A file-size limit is then a failed write, like a full disk.
  const int ranks = executor::launched_for_mpi().count;
  if (ranks > 1 || flags.ranks.value_or(1) == 1) {
    EarlyDraft draft = read_and_apply(arguments);
    hold_ending_signals();
    return RankProcess(flags, std::move(draft)).run(ranks, body);
  }
  hold_ending_signals();
  if (!STEPCAST_CAN_LAUNCH) executor::start_mpi();
  check_input(load_draft(arguments), *flags.ranks);
  if (flags.backend == Backend::cuda) {
    if (const auto reason = executor::why_no_cuda()) throw MachineError(*reason);
  }
  launch_ranks(*flags.ranks, words_of(command, arguments), command == "run" && arguments.has("--save"));
}

}  // namespace stepcast::cli
