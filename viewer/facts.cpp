#include "viewer/facts.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "sim/base/units.hpp"
#include "sim/timeline/palette.hpp"

namespace stepcast::viewer {
namespace {

std::string format_time(Picoseconds time) { return format_seconds(to_seconds(time)); }

std::string_view reason_of(Cause cause) {
  switch (cause) {
    case Cause::stream: return "the work before it on its lane";
    case Cause::event: return "work on another lane";
    case Cause::launch: return "the host, which had not issued it yet";
    case Cause::queue: return "its hardware queue (CUDA_DEVICE_MAX_CONNECTIONS)";
    case Cause::communicator: return "its communicator's previous call";
    case Cause::unknown: break;
  }
  return "nothing that was recorded";
}

std::string name_and_place(const Timeline& timeline, SpanId id) {
  const Span& span = timeline.spans[id];
  return fmt::format("{} on {}", title_of(timeline, span), timeline.lanes[span.lane].name);
}

void add_seconds(const Timeline& timeline, SumBy sum_by, double Difference::* side,
                 std::map<std::string, Difference>& by_name) {
  double ranks = 0;
  for (const RankClass& rank_class : timeline.classes) ranks += rank_class.rank_count;
  std::map<std::string_view, double> seconds;
  for (const Span& span : timeline.spans) {
    if (span.kind == SpanKind::host) continue;
    const std::string_view name = sum_by == SumBy::name ? timeline.text(span.name) : palette[colour_of(span)].label;
    seconds[name] += to_seconds(span.duration()) * timeline.class_of(span).rank_count / ranks;
  }
  for (const auto& [name, total] : seconds) by_name[std::string(name)].*side = total;
}

std::vector<Difference> largest_first(std::vector<Difference> differences) {
  const auto size = [](const Difference& one) { return std::abs(one.after - one.before); };
  std::erase_if(differences, [&](const Difference& one) { return size(one) < least_shown_seconds; });
  std::ranges::stable_sort(differences, std::greater{}, size);
  return differences;
}

}  // namespace

std::vector<Fact> describe(const Timeline& timeline, SpanId id) {
  const Span& span = timeline.spans[id];
  std::vector<Fact> facts{{"Kind", std::string(palette[colour_of(span)].label)},
                          {"Lane", timeline.lanes[span.lane].name + ", " + timeline.class_of(span).name},
                          {"Time", fmt::format("{}, from {}", format_time(span.duration()), format_time(span.start))}};
  if (span.micro_batch >= 0) facts.front().text += fmt::format(", micro-batch {}", span.micro_batch);
  if (span.bytes > 0) {
    facts.push_back({"Bytes", format_bytes(span.bytes)});
    const double moving_seconds = to_seconds(span.duration() - span.waiting);
    if (moving_seconds > 0) facts.back().text += fmt::format(" at {:.1f} GB/s", span.bytes / moving_seconds / 1e9);
  }
  if (span.algorithm != 0) facts.push_back({"Algorithm", timeline.text(span.algorithm)});
  return facts;
}

std::vector<Fact> explain(const Timeline& timeline, SpanId id) {
  const Span& span = timeline.spans[id];
  std::vector<Fact> facts{{"Waited for", std::string(reason_of(span.cause))}};
  if (span.waited_for != no_span) facts.push_back({"", name_and_place(timeline, span.waited_for), span.waited_for});
  if (span.waiting > 0) {
    const std::string peer =
        span.late_peer == no_span ? "a peer" : timeline.class_of(timeline.spans[span.late_peer]).name;
    facts.push_back(
        {"Stood still", fmt::format("{} until {} arrived", format_time(span.waiting), peer), span.late_peer});
  }
  if (span.slowed > 0) {
    const std::string culprit = span.slowed_by != 0 ? " by " + timeline.text(span.slowed_by) : "";
    facts.push_back({"Slowed", format_time(span.slowed) + culprit});
  }
  return facts;
}

std::vector<Difference> span_differences(const Timeline& before, const Timeline& after, SumBy sum_by) {
  std::map<std::string, Difference> by_name;
  add_seconds(before, sum_by, &Difference::before, by_name);
  add_seconds(after, sum_by, &Difference::after, by_name);
  std::vector<Difference> differences;
  differences.reserve(by_name.size());
  for (const auto& [name, seconds] : by_name) differences.push_back({name, seconds.before, seconds.after});
  return largest_first(std::move(differences));
}

std::vector<Difference> breakdown_differences(const Breakdown& before, const Breakdown& after) {
  std::vector<Difference> differences;
  differences.reserve(activity_count);
  for (int line = 0; line < activity_count; ++line) {
    differences.push_back(
        {std::string(label_of(static_cast<Activity>(line))), before.seconds[line], after.seconds[line]});
  }
  return largest_first(std::move(differences));
}

std::string format_change(double before_seconds, double after_seconds) {
  const double change = after_seconds - before_seconds;
  if (std::abs(change) < least_shown_seconds) return "no change";
  const std::string amount = (change > 0 ? "+" : "-") + format_seconds(std::abs(change));
  return before_seconds > 0 ? fmt::format("{} ({:+.1f}%)", amount, 100 * change / before_seconds) : amount;
}

std::string format_tick(Picoseconds time, Picoseconds step) {
  if (time == 0) return "0";
  const auto [unit, name] = time >= 1'000'000'000'000 ? std::pair{1e12, "s"}
                            : time >= 1'000'000'000   ? std::pair{1e9, "ms"}
                                                      : std::pair{1e6, "µs"};
  const int decimals = std::max(0, static_cast<int>(std::ceil(std::log10(unit / static_cast<double>(step)) - 1e-9)));
  return fmt::format("{:.{}f} {}", static_cast<double>(time) / unit, decimals, name);
}

}  // namespace stepcast::viewer
