#include <fmt/core.h>

#include "cli/common/print.hpp"
#include "cli/common/progress.hpp"
#include "cli/run/commands.hpp"
#include "cli/run/rank_process.hpp"
#include "cli/run/report.hpp"

namespace stepcast::cli {
namespace {

executor::LocalJob prepare(const JobDraft& draft, const executor::RunOptions& options, int ranks, int ranks_per_node,
                           bool writer) {
  executor::LocalJob local = executor::plan_locally(draft, ranks, ranks_per_node);
  for (std::string& warning : executor::check_files(local.plan, options, writer)) {
    local.notes.warnings.push_back(std::move(warning));
  }
  return local;
}

void require_an_update(const executor::RunReport& report) {
  if (report.steps == 0 || report.skipped_steps < report.steps) return;
  throw CheckFailure(fmt::format(
      "every step was skipped, so the weights did not change: no gradient was finite. Check the gradients{}",
      report.loss_scale > 1 ? ", or lower training.loss_scale" : ""));
}

void run_steps(const Arguments& arguments, executor::RunOptions options, RankProcess& process) {
  executor::Network& network = process.network();
  const int ranks_per_node = executor::ranks_on_first_host(network);
  executor::LocalJob local;
  executor::together(
      network, [&] { local = prepare(process.draft(), options, network.size(), ranks_per_node, process.speaks()); });
  if (process.speaks()) print_warnings(local.notes);
  const executor::Backend backend = process.agree_on_backend();
  executor::Device& device = process.open_device(backend);

  std::optional<Progress> progress(std::in_place, "Running steps");
  if (!options.save.empty()) options.asked_to_stop = [&] { return process.asked_to_stop(); };
  options.on_step = [&](std::int64_t done) {
    if (options.asked_to_stop) process.defer_stops();
    process.note_step(done);
    process.expect(done < options.steps ? "a step" : nullptr);
    if (process.speaks()) progress->update(done, options.steps);
  };
  const executor::RunReport report = executor::run_job(local, options, network, device);
  progress.reset();
  if (process.speaks()) print_run({local, options, backend, device.info(), report}, arguments.json);
  if (report.steps < options.steps) {
    process.end_stopped(fmt::format("told to end after {} of {} steps; continue with --resume {}", report.steps,
                                    options.steps, report.checkpoint.string()));
  }
  require_an_update(report);
}

void run(const Arguments& arguments) {
  const executor::RunOptions options = read_run_options(arguments);
  run_on_ranks(
      "run", arguments, [&](const JobDraft& draft, int ranks) { prepare(draft, options, ranks, ranks, true); },
      [&](RankProcess& process) { run_steps(arguments, options, process); });
}

}  // namespace

Command run_command() {
  return {.name = "run",
          .summary = "Executes the job on GPUs or CPUs",
          .example = R"(stepcast run best.json --backend cpu --ranks 4
                        stepcast run job.json --ranks 2 --weights w.safetensors --gradients g.safetensors --save out.safetensors
                        mpirun -n 64 stepcast run best.json --backend cuda)",
          .flags = run_flags(),
          .run = run};
}

}  // namespace stepcast::cli
