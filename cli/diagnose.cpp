#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "cli/commands.hpp"
#include "cli/common/listener.hpp"
#include "cli/common/load.hpp"
#include "cli/common/output_file.hpp"
#include "cli/common/print.hpp"
#include "cli/common/step_report.hpp"
#include "cli/common/timed_job.hpp"
#include "cli/common/trace_report.hpp"
#include "sim/base/document.hpp"
#include "sim/base/files.hpp"
#include "sim/base/units.hpp"
#include "sim/engine/simulator.hpp"
#include "sim/engine/slow_step.hpp"
#include "sim/job/validity.hpp"
#include "sim/plan/planner.hpp"
#include "sim/timeline/chrome_trace.hpp"
#include "sim/timeline/html_report.hpp"

namespace stepcast::cli {
namespace {

/// A prediction nearer than this is as good as predictions get.
constexpr double usual_error = 0.1;

struct Diagnosis {
  std::optional<TracedRun> run;
  std::optional<Breakdown> measured;
  double measured_seconds = 0;
  std::optional<StepPrediction> predicted;
  std::optional<SlowStep> slow;
  std::optional<TimedJob> timed;
  std::vector<std::string> findings;
  Notes notes;
};

std::optional<Setting> flag_setting(const Arguments& arguments, const std::string& flag) {
  const auto text = arguments.value(flag);
  return text ? std::optional(Setting{"the value", *text, {flag}}) : std::nullopt;
}

std::string slow_step_finding(const SlowStep& slow, const Cluster& cluster, double measured_seconds) {
  return fmt::format(
      "No bucket size or overlap setting explains {}: with none of its traffic hidden, the step would take {}. If the "
      "links are to blame, their bus bandwidth is {:.2g} GB/s where {:.3g} GB/s is expected. To find out, run `mpirun "
      "-n {} -N {} "
      "{}_perf -b 1M -e 1G -f 2 -g 1 > nccl.log` from nccl-tests, then `stepcast calibrate --nccl-tests nccl.log`",
      format_seconds(measured_seconds), format_seconds(slow.worst_case_seconds), slow.implied_bytes_per_second / 1e9,
      slow.healthy_bytes_per_second / 1e9, cluster.ranks(), std::min(cluster.ranks(), cluster.gpus_per_node()),
      name_of(slow.heaviest.op));
}

std::string difference_finding(const Diagnosis& diagnosis) {
  const double predicted = diagnosis.predicted->seconds;
  const double error = diagnosis.measured_seconds / predicted - 1;
  std::string text = fmt::format("The measured step is {:.0f}% {} than the predicted {}", 100 * std::abs(error),
                                 error > 0 ? "longer" : "shorter", format_seconds(predicted));
  if (!diagnosis.measured || std::abs(error) < usual_error) return text;
  // A trace cannot tell slowed compute from compute.
  Breakdown gap = *diagnosis.measured;
  gap.add(diagnosis.predicted->breakdown, -1);
  gap[Activity::compute] += std::exchange(gap[Activity::compute_slowed_by_overlap], 0);
  const auto* widest = std::ranges::max_element(gap.seconds, {}, [&](double seconds) { return seconds * error; });
  return text + fmt::format("; the largest part of that is {} of {}", format_seconds(std::abs(*widest)),
                            label_of(Activity(widest - gap.seconds.data())));
}

/// The traces tell the job's size where nothing else does.
void compare_with_job(JobDraft draft, Diagnosis& diagnosis) {
  const int traced_ranks = diagnosis.run ? diagnosis.run->world_size.value_or(0) : 0;
  if (traced_ranks > 0 && !draft.find("cluster.gpus")) draft.set("cluster.gpus", traced_ranks, {"the traces"});
  const Job job = resolve(draft, diagnosis.notes);
  const Cluster cluster(job.cluster);
  require_valid(job, draft, cluster.gpus_per_node());
  if (traced_ranks > 0 && traced_ranks != cluster.ranks()) {
    diagnosis.notes.warnings.push_back(
        fmt::format("the traces are of {} ranks, but the job has {}", traced_ranks, cluster.ranks()));
  }
  const Plan plan = make_plan(job, cluster.gpus_per_node());
  diagnosis.predicted = Simulator(job, cluster).predict(plan);
  diagnosis.findings.push_back(difference_finding(diagnosis));
  // Where a trace shows that the kernels or the host take the time, the links are not to blame.
  double unexplained = diagnosis.measured_seconds;
  for (const Activity own : {Activity::compute, Activity::optimizer, Activity::host, Activity::waiting_for_peer}) {
    if (diagnosis.measured)
      unexplained -= std::max(0.0, (*diagnosis.measured)[own] - diagnosis.predicted->breakdown[own]);
  }
  diagnosis.slow = explain_slow_step(job, cluster, plan, *diagnosis.predicted, unexplained);
  if (diagnosis.slow)
    diagnosis.findings.push_back(slow_step_finding(*diagnosis.slow, cluster, diagnosis.measured_seconds));
}

/// With a job to write, the given one may lack its model or its cluster.
void time_job(const JobDraft& draft, Diagnosis& diagnosis) {
  if (!diagnosis.run) throw InputError("--output needs a profiler trace to take the times from");
  const bool is_whole = draft.find("cluster.topology") && (draft.find("model.layers") || draft.find("model.tensors"));
  if (is_whole && (draft.find("cluster.gpus") || diagnosis.run->world_size)) compare_with_job(draft, diagnosis);
  Notes notes;
  diagnosis.timed = timed_job(draft, *diagnosis.run, notes);
  for (const auto list : {&Notes::assumptions, &Notes::warnings}) {
    std::vector<std::string>& known = diagnosis.notes.*list;
    for (const std::string& note : notes.*list) {
      if (std::ranges::find(known, note) == known.end()) known.push_back(note);
    }
  }
}

Diagnosis diagnosis_of(Arguments arguments) {
  Diagnosis diagnosis;
  const std::vector<std::string> traces = take_trace_files(arguments);
  const auto step = flag_setting(arguments, "--step");
  const auto seconds = flag_setting(arguments, "--step-seconds");
  const bool has_job = !arguments.files.empty() || !arguments.sets.empty() || arguments.cluster;
  if (seconds && !traces.empty()) throw InputError(seconds->origin, "the traces give the step's time; leave one out");
  if (traces.empty() && !(seconds && has_job)) {
    for (const std::string& file : arguments.files) arguments.ledger.read_text(file);
    throw InputError("no file is a trace of PyTorch's profiler; give one, or a job and its measured --step-seconds");
  }
  const JobDraft draft = load_draft(arguments);
  if (seconds) {
    diagnosis.measured_seconds = seconds->positive(1e6);
  } else {
    const auto number = step ? std::optional(step->integer(0, std::int64_t{1} << 53)) : std::nullopt;
    diagnosis.run = traced_run(read_traces(traces, arguments), number, diagnosis.notes);
    diagnosis.measured = breakdown_of(diagnosis.run->timeline);
    diagnosis.measured_seconds = to_seconds(diagnosis.run->timeline.step_time());
    diagnosis.findings = findings_of(*diagnosis.run);
  }
  if (arguments.has("--output")) {
    time_job(draft, diagnosis);
  } else if (has_job) {
    compare_with_job(draft, diagnosis);
  }
  return diagnosis;
}

Value diagnosis_json(const Diagnosis& diagnosis) {
  Value json = diagnosis.run ? traces_json(*diagnosis.run) : Value(Value::Object{{"ranks", Value::List{}}});
  json["step_seconds"] = diagnosis.measured_seconds;
  if (diagnosis.measured) json["breakdown"] = breakdown_json(*diagnosis.measured);
  if (diagnosis.predicted) {
    json["predicted"] = Value::Object{{"step_seconds", diagnosis.predicted->seconds},
                                      {"breakdown", breakdown_json(diagnosis.predicted->breakdown)}};
    json["implied_gbytes_per_second"] =
        diagnosis.slow ? Value(diagnosis.slow->implied_bytes_per_second / 1e9) : Value();
  }
  if (const auto& timed = diagnosis.timed) {
    json["timed_job"] =
        Value::Object{{"rank", timed->passes.rank},
                      {"micro_batches", timed->passes.micro_batches},
                      {"forward_seconds", timed->passes.forward_us / 1e6},
                      {"backward_seconds", timed->passes.backward_us / 1e6},
                      {"tensors", timed->tensors},
                      {"predicted_seconds", timed->predicted_seconds ? Value(*timed->predicted_seconds) : Value()}};
  }
  json["findings"] = diagnosis.findings;
  json["assumptions"] = diagnosis.notes.assumptions;
  json["warnings"] = diagnosis.notes.warnings;
  return json;
}

std::string headline(const Diagnosis& diagnosis) {
  const std::string time = format_seconds(diagnosis.measured_seconds);
  return diagnosis.run && diagnosis.run->number
             ? fmt::format("Step {} of the traces took {}", *diagnosis.run->number, time)
             : "The measured step took " + time;
}

void print_both(const Breakdown& measured, const Breakdown& predicted) {
  Table table({"", "Measured", "Predicted"});
  for (int line = 0; line < activity_count; ++line) {
    if (measured.seconds[line] == 0 && predicted.seconds[line] == 0) continue;
    table.add({std::string(label_of(Activity(line))), format_seconds(measured.seconds[line]),
               format_seconds(predicted.seconds[line])});
  }
  table.print();
}

void print_diagnosis(const Diagnosis& diagnosis) {
  print_line(headline(diagnosis) + "\n");
  if (diagnosis.run) {
    print_ranks(*diagnosis.run);
    print_line("\nWhere the step goes:");
    if (diagnosis.predicted) {
      print_both(*diagnosis.measured, diagnosis.predicted->breakdown);
    } else {
      print_breakdown(*diagnosis.measured);
    }
    print_collectives(*diagnosis.run);
  } else {
    print_line("Where the predicted step goes:");
    print_breakdown(diagnosis.predicted->breakdown);
  }
  if (!diagnosis.findings.empty()) print_line("\nFindings:");
  for (const std::string& finding : diagnosis.findings) print_line("  " + finding + ".");
  print_assumptions(diagnosis.notes);
}

void print_timed_job(const TimedJob& timed, const std::string& path) {
  const TracedPasses& passes = timed.passes;
  print_line(
      fmt::format("\nWrote {}: {} tensors with rank {}'s times, {} forward and {} backward{}.", path,
                  format_count(static_cast<std::int64_t>(timed.tensors)), passes.rank,
                  format_seconds(passes.forward_us / 1e6), format_seconds(passes.backward_us / 1e6),
                  passes.micro_batches > 1 ? fmt::format(" in each of {} micro-batches", passes.micro_batches) : ""));
  if (timed.predicted_seconds)
    print_line(fmt::format("With them the predicted step is {}.", format_seconds(*timed.predicted_seconds)));
  print_line(fmt::format("Next: stepcast tune {}{}", path, timed.predicted_seconds ? "" : " --cluster NAME"));
}

void diagnose(const Arguments& arguments) {
  const auto trace = output_path(arguments, "--trace");
  const auto html = output_path(arguments, "--html");
  const auto output = output_path(arguments, "--output");
  const Diagnosis diagnosis = diagnosis_of(arguments);
  if ((trace || html) && !diagnosis.run) throw InputError("--trace and --html need a profiler trace to draw");
  if (trace) write_chrome_trace(diagnosis.run->timeline, *trace);
  if (html) {
    const HtmlReport report{
        "Measured step", {headline(diagnosis)}, *diagnosis.measured, {{"Findings", diagnosis.findings}}};
    write_file(*html, html_page(report, diagnosis.run->timeline));
  }
  if (output) write_file(*output, to_json(diagnosis.timed->file, 2) + "\n");
  if (arguments.json) {
    give_json(arguments, diagnosis_json(diagnosis));
  } else {
    print_diagnosis(diagnosis);
    if (output) print_timed_job(*diagnosis.timed, *output);
  }
  give_warnings(arguments, diagnosis.notes);
}

}  // namespace

Command diagnose_command() {
  return {.name = "diagnose",
          .summary = "Reads profiler traces, alone or against a job's prediction",
          .example = R"(stepcast diagnose traces/
                        stepcast diagnose rank0.json.gz config.json --cluster dgx-h100
                        stepcast diagnose traces/ --cluster dgx-h100 -o timed.json
                        stepcast diagnose job.yaml --step-seconds 4.0)",
          .flags = {{"--step", "N", "The profiler's step to show; by default one of median length"},
                    {"--step-seconds", "S", "A measured step time to explain, where there is no trace"},
                    {"--output", "JOB", "Writes a job with the trace's forward and backward times, for tune", "-o"},
                    {"--trace", "OUT", "Writes that one step's timeline for Perfetto"},
                    {"--html", "OUT", "Writes it as a web page"}},
          .run = diagnose};
}

}  // namespace stepcast::cli
