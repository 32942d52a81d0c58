#include "executor/run/run.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>

#include "executor/run/gradients.hpp"
#include "executor/run/measured_timeline.hpp"
#include "executor/state/checkpoint.hpp"
#include "executor/state/load.hpp"
#include "sim/job/files.hpp"
#include "sim/job/text.hpp"
#include "sim/timeline/chrome_trace.hpp"

namespace stepcast::executor {
namespace {

using Clock = std::chrono::steady_clock;

double mean_over_ranks(Network& network, std::int64_t own) {
  double sum = 0;
  for (const std::string& text : all_gather(network, std::to_string(own))) sum += *parse_number(text);
  return sum / network.size();
}

/// Step times by how much they say. The best kind that there is gets reported.
class StepTimes {
 public:
  explicit StepTimes(std::int64_t steps) {
    for (auto* times : {&steady_, &unusual_, &skipped_}) times->reserve(std::min(steps, std::int64_t{1} << 16));
  }

  void add(double seconds, bool skipped, bool unusual) {
    (skipped ? skipped_ : unusual ? unusual_ : steady_).push_back(seconds);
  }

  void report_in(RunReport& report, Network& network) {
    std::vector<double>& times = !steady_.empty() ? steady_ : !unusual_.empty() ? unusual_ : skipped_;
    report.skipped_steps = std::ssize(skipped_);
    report.timed_steps = std::ssize(times);
    if (times.empty()) return;
    std::ranges::sort(times);
    const double median = (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
    for (const std::string& text : all_gather(network, fmt::format("{}", median))) {
      report.step_seconds = std::max(report.step_seconds, *parse_number(text));
    }
  }

 private:
  std::vector<double> steady_;
  std::vector<double> unusual_;  ///< Warming up, capturing or being traced.
  std::vector<double> skipped_;
};

}  // namespace

std::int64_t load_start(Rank& rank, const RunOptions& options) {
  if (!options.resume.empty()) return load_checkpoint(rank, options.resume);
  together(rank.network, [&] {
    if (options.weights.empty()) return load_seeded_weights(rank, options.seed);
    TensorFile file(options.weights);
    load_weights(rank, file);
  });
  return 0;
}

std::optional<TensorFile> open_gradients(const RunOptions& options) {
  if (options.gradients.empty()) return std::nullopt;
  return TensorFile(options.gradients);
}

std::vector<std::string> check_files(const Plan& plan, const RunOptions& options, bool writer) {
  std::int64_t first_step = 0;
  if (!options.resume.empty()) first_step = require_checkpoint(plan, TensorFile(options.resume)).steps;
  if (!options.weights.empty()) require_weights(plan, TensorFile(options.weights));
  for (const std::filesystem::path& output : {options.save, options.trace}) {
    if (writer && !output.empty() && !std::filesystem::is_fifo(output)) const AtomicFile trial(output);
  }
  if (options.gradients.empty()) return {};
  const auto warning = require_gradients(plan, TensorFile(options.gradients), first_step, options.steps);
  return warning ? std::vector{*warning} : std::vector<std::string>{};
}

RunReport run_job(const LocalJob& local, const RunOptions& options, Network& network, Device& device) {
  const std::string agreement =
      fmt::format("{} {} {} {} {} {} {}", options.with_load, options.steps, options.seed, options.resume.empty(),
                  options.save.empty(), options.trace.empty(), local.job.training.cuda_graphs);
  Rank rank(local.plan, network, device, {.loss_scale_window = options.loss_scale_window, .agreement = agreement});
  if (!options.save.empty()) require_savable(rank);
  std::optional<ModelLoad> load;
  together(network, [&] {
    const LoadNeeds needs = needs_of(local.plan, rank.program);
    if (options.with_load && (!needs.works.empty() || needs.traffic_bytes > 0)) load.emplace(device, needs);
  });
  Runner runner(rank, {.load = load ? &*load : nullptr});
  Gradients gradients(rank, local.job.training.model_type(), options.seed, open_gradients(options));
  const Runner::Model model = [&](const Mark& mark) { gradients.write(mark, runner.step()); };
  RunReport report{.first_step = load_start(rank, options)};
  runner.go_to(report.first_step);

  // The first step loads the kernels and connects the communicators, which a capture should not have to.
  const bool captures = local.job.training.cuda_graphs && gradients.stay_on_device();
  const std::int64_t warm_up_steps = captures ? 2 : 1;
  StepTimes times(options.steps);
  std::vector<TimedInstruction> traced;
  kernels::Counters counters = rank.read_counters();
  for (std::int64_t done = 0; done < options.steps; ++done) {
    if (network.interrupted()) throw MachineError(fmt::format("interrupted before step {}", runner.step()));
    if (options.on_step) options.on_step(done);
    const bool traces = !options.trace.empty() && done + 1 == options.steps;
    const Clock::time_point start = Clock::now();
    if (traces) {
      traced = runner.time_step(model);
    } else if (captures && done > 0) {
      runner.replay_step(model);
      report.used_graph = true;
    } else {
      runner.run_step(model);
    }
    device.finish_all();
    const std::chrono::duration<double> taken = Clock::now() - start;
    counters = rank.read_counters();
    times.add(taken.count(), counters.skipped != 0, traces || done < warm_up_steps);
  }
  if (options.on_step) options.on_step(options.steps);

  times.report_in(report, network);
  report.gradient_norm = counters.gradient_norm;
  report.loss_scale = counters.loss_scale;
  report.received_bytes = mean_over_ranks(network, runner.received_bytes()) / std::max<double>(1, options.steps);
  report.updates = counters.updates;
  report.outcomes = read_outcomes(rank);
  report.buffer_bytes = rank.memory.bytes();
  report.load_bytes = load ? load->bytes() : 0;
  report.unfused_attention = load && load->unfused_attention();
  report.table_bytes = rank.arena.allocated_bytes();
  if (!options.save.empty()) save_checkpoint(rank, runner.step(), options.save);
  if (!options.trace.empty()) {
    report.timeline = gather_timeline(rank, traced);
    together(network, [&] {
      if (network.rank() == 0) write_chrome_trace(report.timeline, options.trace);
    });
  }
  return report;
}

}  // namespace stepcast::executor
