#include "cli/run/report.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "cli/common/print.hpp"
#include "cli/common/sparse_report.hpp"
#include "sim/base/units.hpp"
#include "sim/job/options.hpp"
#include "sim/plan/sparse/layout.hpp"

namespace stepcast::cli {
namespace {

std::string what_the_time_covers(const FinishedRun& run) {
  std::string text = fmt::format(
      "the optimizer's kernels and collectives, {}, and {}",
      run.options.gradients.empty() ? "drawing the gradients" : "reading the gradients' file",
      run.report.load_bytes > 0 ? "a forward and backward load that has the model's shapes and trains nothing"
                                : "no forward or backward pass");
  if (run.report.unfused_attention) text += "; attention ran as its GEMMs";
  if (run.device.is_shared) {
    text += fmt::format("; ranks share a {}, so the run proves results and not times", run.device.shared_part());
  }
  return text;
}

Value measured_sparse_json(const FinishedRun& run) {
  const executor::RunReport& report = run.report;
  const std::int64_t warmup = run.local.plan.programs.front().sparse->options.warmup_steps;
  const std::int64_t first_update = report.updates - (report.steps - report.skipped_steps);
  Value json = sparse_json(run.local.plan, report.timeline);
  json["received_bytes"] = report.received_bytes;
  if (!report.outcomes.empty())
    json["warmup_steps"] = std::max<std::int64_t>(0, std::min(warmup, report.updates) - first_update);
  if (report.updates <= std::max(warmup, first_update)) return json;
  auto group = json["groups"].get_if<Value::List>()->begin();
  for (const executor::GroupOutcome& outcome : report.outcomes) {
    Value& members = *group++;
    const auto add = [&](std::string_view key, double number) {
      members[key] = std::isfinite(number) ? Value(number) : Value();
    };
    members["selected"] = outcome.selected;
    add("threshold", outcome.threshold);
    if (outcome.kept) members["kept"] = *outcome.kept;
    if (outcome.global_threshold) add("global_threshold", *outcome.global_threshold);
    if (outcome.distance) add("distance", *outcome.distance);
  }
  return json;
}

void print_as_json(const FinishedRun& run) {
  const executor::RunReport& report = run.report;
  Value json =
      Value::Object{{"step_seconds", report.step_seconds},
                    {"step_seconds_covers", what_the_time_covers(run)},
                    {"steps", report.steps},
                    {"skipped_steps", report.skipped_steps},
                    {"timed_steps", report.timed_steps},
                    {"first_step", report.first_step},
                    {"backend", name_of(run.backend)},
                    {"device", run.device.name},
                    {"ranks", run.local.plan.rank_count},
                    {"ranks_share_device", run.device.is_shared},
                    {"graph", report.used_graph},
                    {"gradient_norm", std::isfinite(report.gradient_norm) ? Value(report.gradient_norm) : Value()},
                    {"loss_scale", report.loss_scale},
                    {"loss_scale_window", report.loss_scale_window},
                    {"checkpoint", report.checkpoint.empty() ? Value() : Value(report.checkpoint.string())},
                    {"memory", Value::Object{{"buffer_bytes", report.buffer_bytes},
                                             {"table_bytes", report.table_bytes},
                                             {"load_bytes", report.load_bytes}}},
                    {"received_bytes", report.received_bytes},
                    {"warnings", run.local.notes.warnings}};
  if (is_sparse(run.local.plan)) json["sparse"] = measured_sparse_json(run);
  print_json(json);
}

void print_as_text(const FinishedRun& run) {
  const executor::RunReport& report = run.report;
  const int ranks = run.local.plan.rank_count;
  print_line(fmt::format("Ran {} on {} {} rank{} ({})", run.local.job.optimizer.name(), ranks, name_of(run.backend),
                         ranks == 1 ? "" : "s", run.device.name));
  Table table;
  table.add(
      {"Steps", fmt::format("{} from step {}, {} skipped", report.steps, report.first_step, report.skipped_steps)});
  if (report.timed_steps > 0) {
    table.add({"Step time", fmt::format("{}, measured: the median of {}{}", format_seconds(report.step_seconds),
                                        report.timed_steps, report.used_graph ? ", replayed as a graph" : "")});
    table.add({"Gradient norm", fmt::format("{:.6g} in the last step", report.gradient_norm)});
  }
  if (report.loss_scale_window > 0) table.add({"Loss scale", fmt::format("{:g} for the next step", report.loss_scale)});
  table.add({"Memory", fmt::format("{} of buffers and {} of kernel tables on rank 0", format_bytes(report.buffer_bytes),
                                   format_bytes(report.table_bytes))});
  if (!run.options.save.empty()) table.add({"Checkpoint", "saved to " + report.checkpoint.string()});
  if (!run.options.trace.empty() && report.steps == run.options.steps)
    table.add({"Trace", "saved to " + run.options.trace.string()});
  table.print();
  if (report.timed_steps > 0) print_line(fmt::format("The step time covers {}.", what_the_time_covers(run)));
  if (is_sparse(run.local.plan)) print_sparse(measured_sparse_json(run), report.step_seconds);
}

}  // namespace

void print_run(const FinishedRun& run, bool json) { json ? print_as_json(run) : print_as_text(run); }

}  // namespace stepcast::cli
