#include "sim/timeline/timeline.hpp"

#include <doctest/doctest.h>

#include "sim/base/document.hpp"
#include "sim/base/files.hpp"
#include "sim/timeline/breakdown.hpp"
#include "sim/timeline/chrome_trace.hpp"
#include "sim/timeline/critical_path.hpp"
#include "tests/support/paths.hpp"

namespace stepcast {
namespace {

constexpr Picoseconds second = 1'000'000'000'000;

/// As measured, with no causes. A kernel from 1 to 5 s, slowed by 1; a transfer from 3 to 9, which waits until 6; an
/// update from 9 to 10.
Timeline measured() {
  Timeline timeline;
  timeline.classes = {{"rank \"0\"", 0, 1, 0, 10 * second}};
  timeline.lanes = {{0, "main"}, {0, "side"}};
  timeline.spans = {{.start = second,
                     .end = 5 * second,
                     .purpose = Purpose::backward,
                     .name = timeline.intern("gemm\n"),
                     .slowed = second},
                    {.lane = 1,
                     .start = 3 * second,
                     .end = 9 * second,
                     .kind = SpanKind::transfer,
                     .purpose = Purpose::gradient_sync,
                     .name = timeline.intern("sum"),
                     .bytes = 64,
                     .waiting = 3 * second},
                    {.start = 9 * second, .end = 10 * second, .name = timeline.intern("Adam")}};
  return timeline;
}

TEST_CASE("each moment goes to one line of the breakdown") {
  Breakdown expected;
  expected[Activity::host] = expected[Activity::compute_slowed_by_overlap] = 1;
  expected[Activity::waiting_for_peer] = expected[Activity::optimizer] = 1;
  expected[Activity::compute] = expected[Activity::exposed_gradient_sync] = 3;
  const Breakdown breakdown = breakdown_of(measured());
  for (int line = 0; line < activity_count; ++line)
    CHECK(breakdown.seconds[line] == doctest::Approx(expected.seconds[line]));
}

TEST_CASE("classes count by their ranks, and a shorter step waits") {
  Timeline timeline = measured();
  timeline.classes.push_back({"idle", 1, 3, 0, 6 * second});
  const Breakdown breakdown = breakdown_of(timeline);
  CHECK(breakdown.total() == doctest::Approx(10));
  CHECK(breakdown[Activity::waiting_for_peer] == doctest::Approx((1 + 3 * 4) / 4.0));
}

TEST_CASE("the critical path follows stated causes, and otherwise the latest end") {
  Timeline timeline = measured();
  CHECK(critical_path(timeline) == std::vector<SpanId>{1, 2});
  timeline.spans[2].cause = Cause::stream;
  timeline.spans[2].waited_for = 0;
  CHECK(critical_path(timeline) == std::vector<SpanId>{0, 2});
  CHECK(critical_path(Timeline{}).empty());
}

TEST_CASE("a trace is JSON with an event for each span") {
  const testing::ScratchFolder folder;
  write_chrome_trace(measured(), folder.path() / "step.json");
  const Value trace = parse_json(read_text_file(folder.path() / "step.json"), "step.json");
  std::vector<Value> spans;
  for (const Value& event : *trace.at("traceEvents").get_if<Value::List>()) {
    if (event.at("ph") == "X") spans.push_back(event);
  }
  REQUIRE(spans.size() == 3);
  CHECK(trace.at("traceEvents.0.args.name") == "rank \"0\"");
  CHECK(spans[0].at("name") == "gemm\n");
  CHECK(spans[1].at("ts").number() == 3e6);
  CHECK(spans[1].at("dur").number() == 6e6);
  CHECK(spans[1].at("args.waiting_us").number() == 3e6);
  CHECK(spans[1].at("tid") != spans[0].at("tid"));
}

}  // namespace
}  // namespace stepcast
