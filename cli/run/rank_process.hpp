#pragma once

#include <functional>
#include <memory>
#include <string>
#include <variant>

#include "cli/run/flags.hpp"
#include "cli/run/watchdog.hpp"
#include "executor/measure/machine.hpp"

namespace stepcast::cli {

/// The job, read before the ranks have met, or the error that they will report together.
using EarlyDraft = std::variant<JobDraft, InputError>;

/// This process as one of a command's ranks.
class RankProcess {
 public:
  using Body = std::function<void(RankProcess&)>;

  RankProcess(LaunchFlags flags, EarlyDraft draft) : flags_(flags), draft_(std::move(draft)) {}

  /// Joins the other ranks, runs `body`, and leaves. An error ends the process, with one message for all ranks.
  void run(int ranks, const Body& body);

  executor::Network& network() { return *network_; }
  /// The job, whose `env` is in force. Throws the InputError that reading it gave.
  const JobDraft& draft() const;
  bool speaks() const { return network_->rank() == 0; }
  executor::Backend agree_on_backend();
  /// The device stays until the process leaves, and a failure names its last collective.
  executor::Device& open_device(executor::Backend backend);
  /// For work that opens devices of its own. The watchdog follows its activities, which `on_activity` may show.
  executor::Machine machine(const std::function<void()>& on_activity);

  /// The activity, a literal, must end within the timeout. Null for none.
  void expect(const char* activity);
  void note_step(std::int64_t step) { watchdog_.note_step(step); }

  /// From here on, a signal that asks for a stop only sets `asked_to_stop`.
  void defer_stops() { watchdog_.defer_stops(); }
  bool asked_to_stop() const { return watchdog_.asked_to_stop(); }
  /// Ends the process as a shell reports SIGTERM. All ranks must call it.
  [[noreturn]] void end_stopped(const std::string& reason);

 private:
  void join(int ranks);
  void leave();
  [[noreturn]] void end_together(int status, const std::exception& error);
  [[noreturn]] void end_alone(const std::exception& error);

  LaunchFlags flags_;
  EarlyDraft draft_;
  std::unique_ptr<executor::Network> network_;
  std::unique_ptr<executor::Device> device_;
  Watchdog watchdog_;
};

/// Runs `body` on every rank: those of mpirun or srun, those that --ranks starts, or this process alone. Before it
/// starts any, `check_input` gets the job and their number, so that whatever is wrong with the input is said once.
void run_on_ranks(const std::string& command, const Arguments& arguments,
                  const std::function<void(const JobDraft&, int ranks)>& check_input, const RankProcess::Body& body);

}  // namespace stepcast::cli
