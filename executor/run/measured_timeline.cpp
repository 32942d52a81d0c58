#include "executor/run/measured_timeline.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "sim/base/document.hpp"

namespace stepcast::executor {
namespace {

Value describe(const TimedInstruction& timed) {
  const Operation& operation = *timed.instruction->operation;
  const auto* collective = std::get_if<Collective>(&operation.body);
  const std::string prefix = collective != nullptr ? fmt::format("{} ", name_of(collective->op)) : "";
  // A stand-in counts as the traffic that it replaces. A collective of one rank is only a copy.
  const bool is_traffic = collective != nullptr || std::holds_alternative<Transfer>(operation.body);
  return Value::Object{{"name", prefix + std::string(operation.name)},
                       {"stream", operation.stream},
                       {"start", to_picoseconds(timed.start_seconds)},
                       {"end", to_picoseconds(timed.end_seconds)},
                       {"transfer", is_traffic && !std::holds_alternative<Launches>(timed.instruction->body)},
                       {"purpose", static_cast<int>(operation.purpose)},
                       {"index", operation.index},
                       {"bytes", timed.instruction->bytes}};
}

void add_rank(Timeline& timeline, const Plan& plan, const Value::List& spans) {
  const auto rank = static_cast<int>(timeline.classes.size());
  RankClass& rank_class = timeline.classes.emplace_back(RankClass{fmt::format("rank {} (measured)", rank), rank});
  std::map<StreamId, int> lanes;
  const auto lane_of = [&](StreamId stream) {
    const auto [found, is_new] = lanes.emplace(stream, timeline.lanes.size());
    if (is_new) timeline.lanes.push_back({rank, plan.streams[stream]});
    return found->second;
  };
  lane_of(main_stream);
  for (const Value& span : spans) {
    const auto whole = [&](std::string_view key) { return *span.at(key).get_if<std::int64_t>(); };
    timeline.spans.push_back({.lane = lane_of(static_cast<StreamId>(whole("stream"))),
                              .start = whole("start"),
                              .end = whole("end"),
                              .kind = *span.at("transfer").get_if<bool>() ? SpanKind::transfer : SpanKind::kernel,
                              .purpose = static_cast<Purpose>(whole("purpose")),
                              .name = timeline.intern(*span.at("name").get_if<std::string>()),
                              .index = static_cast<int>(whole("index")),
                              .bytes = whole("bytes")});
    rank_class.end = std::max(rank_class.end, whole("end"));
  }
}

}  // namespace

Timeline gather_timeline(Rank& rank, std::span<const TimedInstruction> timed) {
  Value::List own(timed.size());
  std::ranges::transform(timed, own.begin(), describe);
  Timeline timeline;
  for (const std::string& text : gather(rank.network, to_json(std::move(own)))) {
    add_rank(timeline, rank.plan, *parse_json(text, "a rank's timeline").get_if<Value::List>());
  }
  return timeline;
}

}  // namespace stepcast::executor
