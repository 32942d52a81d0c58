#include "cli/common/trace_report.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "cli/common/json_values.hpp"
#include "cli/common/print.hpp"
#include "cli/common/progress.hpp"
#include "sim/base/units.hpp"
#include "sim/cluster/measured_sweep.hpp"
#include "sim/timeline/breakdown.hpp"

namespace stepcast::cli {
namespace {

/// Less of a step than this is not worth a sentence.
constexpr double notable_share = 0.05;
constexpr std::size_t most_rows = 16;

std::string op_name(const TracedCollective& collective) {
  return std::string(collective.op ? name_of(*collective.op) : "other");
}

double step_seconds(const TracedRun& run, std::size_t index) { return to_seconds(run.timeline.classes[index].end); }

/// The rank that the others wait for longest, if that matters.
const TracedRank* latest_rank(const TracedRun& run) {
  const TracedRank& latest = *std::ranges::max_element(run.ranks, {}, &TracedRank::keeps_waiting_seconds);
  return latest.keeps_waiting_seconds > notable_share * to_seconds(run.timeline.step_time()) ? &latest : nullptr;
}

double exposed_seconds(const Breakdown& parts) {
  return parts.total() - parts[Activity::compute] - parts[Activity::optimizer] - parts[Activity::host];
}

std::optional<std::string> overlap_finding(const TracedRun& run) {
  double traffic_seconds = 0;
  for (const TracedCall& call : run.ranks.front().calls)
    traffic_seconds += to_seconds(run.timeline.spans[call.span].duration());
  if (traffic_seconds == 0) return std::nullopt;
  const double exposed = exposed_seconds(breakdown_of(run.timeline, 0));
  std::string text = fmt::format("On rank {}, NCCL's kernels run for {}, and for {} no other kernel runs beside them",
                                 run.ranks.front().rank, format_seconds(traffic_seconds), format_seconds(exposed));
  if (exposed > (1 - notable_share) * traffic_seconds && exposed > notable_share * step_seconds(run, 0)) {
    text += ". Nothing overlaps: check the optimizer's overlap settings and CUDA_DEVICE_MAX_CONNECTIONS";
  }
  return text;
}

/// Over `count` calls alike, which moved data for so long in all.
std::optional<double> bus_gbytes_per_second(const TracedCollective& call, int count, double moving_seconds) {
  if (!call.op || call.bytes <= 0 || call.group_size <= 1 || moving_seconds <= 0) return std::nullopt;
  return count * static_cast<double>(call.bytes) * bus_factor(*call.op, call.group_size) / moving_seconds / 1e9;
}

Value call_json(const TracedCall& call, const Timeline& timeline) {
  const Span& span = timeline.spans[call.span];
  return Value::Object{{"op", op_name(call.collective)},
                       {"elements", positive_or_null(call.collective.elements)},
                       {"bytes", positive_or_null(call.collective.bytes)},
                       {"group_size", positive_or_null(call.collective.group_size)},
                       {"seconds", to_seconds(span.duration())},
                       {"waiting_seconds", to_seconds(span.waiting)},
                       {"bus_gbytes_per_second", or_null(bus_gbytes_per_second(
                                                     call.collective, 1, to_seconds(span.duration() - span.waiting)))}};
}

}  // namespace

std::vector<std::string> take_trace_files(Arguments& arguments) {
  std::vector<std::string> paths;
  std::erase_if(arguments.files, [&](const std::string& file) {
    const std::vector<std::string> found = trace_files_at(file);
    paths.insert(paths.end(), found.begin(), found.end());
    return !found.empty();
  });
  for (const std::string& path : paths) arguments.ledger.add_input(path);
  return paths;
}

std::vector<RankTrace> read_traces(const std::vector<std::string>& paths, const Arguments& arguments) {
  std::vector<RankTrace> traces;
  for (const std::string& path : paths) {
    Progress progress("Reading " + path, arguments.listener);
    auto read = read_profiler_trace(path, [&](std::int64_t done, std::int64_t total) { progress.update(done, total); });
    std::ranges::move(read, std::back_inserter(traces));
  }
  return traces;
}

std::vector<std::string> findings_of(const TracedRun& run) {
  std::vector<std::string> findings;
  if (auto overlap = overlap_finding(run)) findings.push_back(std::move(*overlap));
  const Breakdown parts = breakdown_of(run.timeline);
  if (parts[Activity::host] > 2 * notable_share * parts.total()) {
    findings.push_back(
        fmt::format("The GPU has nothing to run for {}: the host, the data loader or the profiler itself "
                    "holds it up, and no bucket size changes that",
                    format_seconds(parts[Activity::host])));
  }
  if (const TracedRank* late = latest_rank(run)) {
    findings.push_back(fmt::format("{} {} reaches its collectives last, and keeps others waiting for {}",
                                   run.has_every_rank() ? "Rank" : "Among the traced ranks,", late->rank,
                                   format_seconds(late->keeps_waiting_seconds)));
  }
  if (run.world_size > std::ssize(run.ranks)) {
    findings.push_back(
        fmt::format("The traces cover {} of {} ranks. A collective's time may be waiting for one of the "
                    "others, so they name no culprit for the whole job",
                    run.ranks.size(), *run.world_size));
  }
  return findings;
}

Value traces_json(const TracedRun& run) {
  Value::List ranks;
  for (std::size_t index = 0; index < run.ranks.size(); ++index) {
    const TracedRank& rank = run.ranks[index];
    Value::List calls;
    for (const TracedCall& call : rank.calls) calls.push_back(call_json(call, run.timeline));
    ranks.emplace_back(Value::Object{{"rank", rank.rank},
                                     {"kernels", rank.trace.kernels},
                                     {"nccl_kernels", rank.trace.collectives.size()},
                                     {"step_seconds", step_seconds(run, index)},
                                     {"keeps_waiting_seconds", rank.keeps_waiting_seconds},
                                     {"collectives", std::move(calls)}});
  }
  const TracedRank* late = run.has_every_rank() ? latest_rank(run) : nullptr;
  return Value::Object{{"ranks", std::move(ranks)},
                       {"world_size", or_null(run.world_size)},
                       {"step", or_null(run.number)},
                       {"late_rank", late ? Value(late->rank) : Value()}};
}

void print_ranks(const TracedRun& run) {
  Table table({"Rank", "Kernels in trace", "Of NCCL", "Step", "Exposed NCCL", "GPU idle"});
  for (std::size_t index = 0; index < std::min(run.ranks.size(), most_rows); ++index) {
    const TracedRank& rank = run.ranks[index];
    const Breakdown parts = breakdown_of(run.timeline, static_cast<int>(index));
    table.add({std::to_string(rank.rank), format_count(rank.trace.kernels),
               format_count(std::ssize(rank.trace.collectives)), format_seconds(step_seconds(run, index)),
               format_seconds(std::max(0.0, exposed_seconds(parts))), format_seconds(parts[Activity::host])});
  }
  table.print();
  if (run.ranks.size() > most_rows)
    print_line(fmt::format("  and {} more, which --json lists", run.ranks.size() - most_rows));
}

void print_collectives(const TracedRun& run) {
  struct Alike {
    const TracedCollective* collective;
    int count = 0;
    double seconds = 0;
    double waiting_seconds = 0;
  };
  std::vector<Alike> kinds;
  std::map<std::tuple<std::string, std::int64_t, std::string>, std::size_t> places;
  for (const auto& [collective, id] : run.ranks.front().calls) {
    const auto [place, fresh] =
        places.try_emplace({op_name(collective), collective.elements, collective.group}, kinds.size());
    if (fresh) kinds.push_back({&collective});
    Alike& kind = kinds[place->second];
    ++kind.count;
    kind.seconds += to_seconds(run.timeline.spans[id].duration());
    kind.waiting_seconds += to_seconds(run.timeline.spans[id].waiting);
  }
  if (kinds.empty()) return;
  if (kinds.size() > most_rows) std::ranges::stable_sort(kinds, std::greater(), &Alike::seconds);
  Table table({"Collective", "Elements", "Calls", "Time", "Waiting", "Bus GB/s"});
  for (const auto& [collective, count, seconds, waiting] : std::span(kinds).first(std::min(kinds.size(), most_rows))) {
    const std::optional<double> rate = bus_gbytes_per_second(*collective, count, seconds - waiting);
    table.add({op_name(*collective), collective->elements > 0 ? std::to_string(collective->elements) : "-",
               std::to_string(count), format_seconds(seconds), waiting > 0 ? format_seconds(waiting) : "-",
               rate ? fmt::format("{:.2f}", *rate) : "-"});
  }
  print_line(fmt::format("\nCollectives of rank {}:", run.ranks.front().rank));
  table.print();
  if (kinds.size() > most_rows)
    print_line(fmt::format("  and {} shorter kinds, which --json lists", kinds.size() - most_rows));
}

}  // namespace stepcast::cli
