#include "sim/formats/traced_run.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "sim/base/errors.hpp"
#include "sim/base/text.hpp"

namespace stepcast {
namespace {

/// A step on the GPU's clock.
struct Window {
  double begin_us = 0;
  double end_us = 0;
  int step = -1;
  bool whole = false;  ///< The next step is in the trace too, and so ends this one.
};

/// From a step's first kernel to the next one's. The last step lasts as long as the GPU or the host took over it.
std::map<std::int64_t, Window> windows_of(const RankTrace& trace) {
  std::map<std::int64_t, Window> windows;
  for (const GpuWork& work : trace.work) {
    if (work.step < 0) continue;
    const TracedStep& step = trace.steps[work.step];
    Window& window =
        windows.try_emplace(step.number, Window{work.start_us, work.start_us + step.host_us, work.step}).first->second;
    window.end_us = std::max(window.end_us, work.start_us + work.duration_us);
  }
  for (auto& [number, window] : windows) {
    const auto next = windows.upper_bound(number);
    window.whole = next != windows.end() && next->first - 1 == number && next->second.begin_us > window.begin_us;
    if (window.whole) window.end_us = next->second.begin_us;
  }
  return windows;
}

Window whole_trace(const RankTrace& trace) {
  Window window{trace.work.front().start_us, trace.work.front().start_us};
  for (const GpuWork& work : trace.work) window.end_us = std::max(window.end_us, work.start_us + work.duration_us);
  // A stated step also holds the idle time before the first kernel and after the last.
  window.begin_us = std::min(window.begin_us, std::max(0.0, window.end_us - trace.step_us));
  window.end_us = std::max(window.end_us, window.begin_us + trace.step_us);
  return window;
}

std::optional<std::int64_t> choose_step(const std::vector<TracedRank>& ranks, std::optional<std::int64_t> asked) {
  std::map<std::int64_t, Window> shared = windows_of(ranks.front().trace);
  bool marked = false;
  for (const TracedRank& rank : ranks) {
    const auto own = windows_of(rank.trace);
    marked = marked || !own.empty();
    std::erase_if(shared, [&](const auto& entry) { return !own.contains(entry.first); });
  }
  if (marked && shared.empty())
    throw InputError("the traces have no step in common; give those of one profiling window");
  if (asked && !shared.contains(*asked)) {
    throw InputError({"--step"}, shared.empty() ? std::string("the traces mark no steps")
                                                : fmt::format("the traces hold steps {} to {}", shared.begin()->first,
                                                              shared.rbegin()->first));
  }
  if (asked || shared.empty()) return asked;
  const auto is_whole = [](const auto& entry) { return entry.second.whole; };
  const bool any_whole = std::ranges::any_of(shared, is_whole);
  std::vector<std::pair<double, std::int64_t>> lengths;
  for (const auto& [number, window] : shared) {
    if (window.whole || !any_whole) lengths.emplace_back(window.end_us - window.begin_us, number);
  }
  std::ranges::sort(lengths);
  return lengths[(lengths.size() - 1) / 2].second;
}

/// "gemm" from "void cutlass::gemm<float>(Params)".
std::string_view short_name(std::string_view name) {
  if (name.starts_with("void ")) name.remove_prefix(5);
  const std::size_t hidden = name.rfind("(anonymous namespace)::", name.find('<'));
  if (hidden != std::string_view::npos) name.remove_prefix(name.find("::", hidden) + 2);
  const std::string_view bare = name.substr(0, name.find_first_of("<("));
  return bare.empty() ? name : trim(bare);
}

void add_rank(TracedRank& rank, const Window& window, Timeline& timeline) {
  const auto since_begin = [&](double time_us) {
    return to_picoseconds(std::max(0.0, time_us - window.begin_us) / 1e6);
  };
  const auto rank_class = static_cast<int>(timeline.classes.size());
  timeline.classes.push_back({fmt::format("rank {}", rank.rank), rank.rank, 1, 0, since_begin(window.end_us)});
  struct Stream {
    int lane;
    Picoseconds busy_until;
  };
  std::map<int, Stream> streams;
  for (const GpuWork& work : rank.trace.work) {
    const double end_us = work.start_us + work.duration_us;
    const bool own = work.step == window.step || window.step < 0;
    if (!own && (end_us <= window.begin_us || work.start_us >= window.end_us)) continue;
    const auto [stream, fresh] = streams.try_emplace(work.stream, Stream{static_cast<int>(timeline.lanes.size()), 0});
    const std::string& name = rank.trace.streams[work.stream];
    if (fresh) timeline.lanes.push_back({rank_class, name.starts_with("stream") ? name : "stream " + name});
    // A kernel may start while the one before it drains.
    Span span{.lane = stream->second.lane,
              .start = std::max(since_begin(work.start_us), stream->second.busy_until),
              .purpose = work.purpose};
    stream->second.busy_until = span.end = std::max(span.start, since_begin(end_us));
    span.name = timeline.intern(short_name(rank.trace.names[work.name]));
    if (work.collective >= 0) {
      const TracedCollective& collective = rank.trace.collectives[work.collective];
      span.kind = SpanKind::transfer;
      span.bytes = collective.bytes;
      span.waiting = std::min(span.duration(), to_picoseconds(collective.waiting_us / 1e6));
      if (own) rank.calls.push_back({collective, static_cast<SpanId>(timeline.spans.size())});
    }
    timeline.spans.push_back(span);
  }
}

struct Arrival {
  TracedRank* rank;
  SpanId span;
};

/// A collective ends on all its members together, so the one whose kernel is shortest came last. That needs no
/// common clock.
void mark_waiting(const std::vector<Arrival>& members, Timeline& timeline) {
  const auto duration = [&](const Arrival& member) { return timeline.spans[member.span].duration(); };
  const auto [last, first] = std::ranges::minmax(members, {}, duration);
  last.rank->keeps_waiting_seconds += to_seconds(duration(first) - duration(last));
  for (const Arrival& member : members) {
    Span& span = timeline.spans[member.span];
    span.waiting = span.duration() - duration(last);
    if (span.waiting > 0) span.late_peer = last.span;
  }
}

void match_calls(TracedRun& step) {
  using Series = std::pair<std::string, std::optional<CollectiveOp>>;
  std::map<Series, std::map<TracedRank*, std::vector<SpanId>>> series;
  for (TracedRank& rank : step.ranks) {
    for (const auto& [collective, span] : rank.calls) {
      const bool members_known = !collective.group.empty() || step.has_every_rank();
      if (members_known && collective.op != CollectiveOp::sendrecv)
        series[{collective.group, collective.op}][&rank].push_back(span);
    }
  }
  for (const auto& [key, by_rank] : series) {
    const std::size_t calls = by_rank.begin()->second.size();
    const auto differs = [&](const auto& entry) { return entry.second.size() != calls; };
    if (by_rank.size() < 2 || std::ranges::any_of(by_rank, differs)) continue;
    for (std::size_t call = 0; call < calls; ++call) {
      std::vector<Arrival> members;
      members.reserve(by_rank.size());
      for (const auto& [rank, spans] : by_rank) members.push_back({rank, spans[call]});
      mark_waiting(members, step.timeline);
    }
  }
}

/// Traces that do not say their rank take the lowest free ones.
std::vector<TracedRank> number_ranks(std::vector<RankTrace> traces, Notes& notes) {
  std::map<int, std::string> taken;
  for (const RankTrace& trace : traces) {
    if (!trace.rank) continue;
    if (trace.world_size != traces.front().world_size) {
      throw InputError({trace.source}, "its job has another number of ranks than " + traces.front().source +
                                           "; give the traces of one run");
    }
    if (const auto [earlier, fresh] = taken.emplace(*trace.rank, trace.source); !fresh) {
      throw InputError({trace.source}, fmt::format("this and {} are both of rank {}; give one trace for each rank",
                                                   earlier->second, *trace.rank));
    }
  }
  if (traces.size() > std::max<std::size_t>(1, taken.size())) {
    notes.assumptions.emplace_back("Traces that do not name their rank are numbered in the order given");
  }
  std::vector<TracedRank> ranks;
  int next = 0;
  for (RankTrace& trace : traces) {
    while (taken.contains(next)) ++next;
    const int rank = trace.rank ? *trace.rank : next++;
    ranks.push_back({std::move(trace), rank});
  }
  std::ranges::sort(ranks, {}, &TracedRank::rank);
  return ranks;
}

}  // namespace

TracedRun traced_run(std::vector<RankTrace> traces, std::optional<std::int64_t> number, Notes& notes) {
  TracedRun step{.ranks = number_ranks(std::move(traces), notes)};
  step.world_size = step.ranks.front().trace.world_size;
  step.number = choose_step(step.ranks, number);
  if (!step.number)
    notes.assumptions.emplace_back("No ProfilerStep marks the steps, so each whole trace counts as one");
  for (TracedRank& rank : step.ranks) {
    add_rank(rank, step.number ? windows_of(rank.trace).at(*step.number) : whole_trace(rank.trace), step.timeline);
  }
  match_calls(step);
  return step;
}

std::vector<std::string> trace_files_at(const std::string& path) {
  std::error_code error;
  if (!std::filesystem::is_directory(path, error))
    return is_trace_file(path) ? std::vector{path} : std::vector<std::string>{};
  std::set<std::string> found;
  for (const auto& entry : std::filesystem::directory_iterator(path, error)) {
    if (is_trace_file(entry.path().string())) found.insert(entry.path().string());
  }
  if (found.empty()) throw InputError({path}, "this folder holds no profiler trace");
  return {found.begin(), found.end()};
}

}  // namespace stepcast
