#include "sim/plan/check.hpp"

#include <doctest/doctest.h>

#include <algorithm>

#include "sim/base/document.hpp"
#include "sim/base/errors.hpp"
#include "sim/job/options.hpp"
#include "sim/plan/planner.hpp"
#include "tests/support/jobs.hpp"
#include "tests/support/random_jobs.hpp"

namespace stepcast {
namespace {

using doctest::Contains;
using Operations = std::vector<Operation>;

/// One program for each list, on three streams, with communicators "a" and "b" over all ranks.
Plan hand_plan(const std::vector<Operations>& ranks) {
  const int count = static_cast<int>(ranks.size());
  Plan plan{.workload = std::make_shared<Workload>(Workload{.stages = {{.rank_count = count}}}),
            .rank_count = count,
            .streams = {"main", "one", "two"},
            .communicators = {{"a", {count, 1}}, {"b", {count, 1}}},
            .event_count = 1};
  for (int rank = 0; rank < count; ++rank) {
    plan.programs.push_back({.first_rank = rank,
                             .rank_count = 1,
                             .buffers = {{.name = "data", .elements = 100}},
                             .variants = {{1, ranks[rank]}}});
  }
  return plan;
}

Operation reduce(CommunicatorId communicator, StreamId stream, std::int64_t elements = 8) {
  return {.body = Collective{.communicator = communicator, .elements = elements},
          .name = communicator == 0 ? "first" : "second",
          .stream = stream};
}
Operation transfer(bool sends, bool grouped = false) {
  return {.body = Transfer{.sends = sends, .elements = 8, .grouped_with_next = grouped}};
}
Operation fill(std::int64_t offset, std::int64_t elements, StreamId stream) {
  return {.body = Kernel{MemoryPass{}, Fill{{0, offset, elements}}}, .name = "fill", .stream = stream};
}
Operation record(StreamId stream) { return {.body = RecordEvent{0}, .stream = stream}; }
Operation wait(StreamId stream) { return {.body = WaitEvent{0}, .stream = stream}; }
Operation host_wait(StreamId stream) { return {.body = HostWait{}, .stream = stream}; }

TEST_CASE("Two streams race only where they overlap with nothing between them") {
  CHECK_FALSE(find_race(hand_plan({{fill(0, 50, 0), fill(50, 50, 1)}})));
  CHECK_THROWS_WITH_AS(check_plan(hand_plan({{fill(0, 51, 0), fill(50, 50, 1)}}), 8),
                       Contains("on stream \"one\" writes elements 50 to 100 of \"data\""), CheckFailure);
  // The event orders this step, but the next step's first kernel also has to wait.
  Operations ordered{fill(0, 51, 0), record(0), wait(1), fill(50, 50, 1)};
  CHECK(find_race(hand_plan({ordered})));
  ordered.push_back(host_wait(1));
  CHECK_FALSE(find_race(hand_plan({ordered})));
  CHECK_THROWS_WITH(check_plan(hand_plan({{fill(60, 50, 0)}}), 8), Contains("outside"));
}

TEST_CASE("Collectives in opposite orders deadlock on one queue, and the report spells out the cycle") {
  const Plan plan = hand_plan({{reduce(0, 1), reduce(1, 1)}, {reduce(1, 1), reduce(0, 1)}});
  const std::string report = find_deadlock(plan, 8).value_or("");
  for (const char* part :
       {"rank 0's all_reduce \"first\"", "rank 1's all_reduce \"second\"", "peer", "in its stream"}) {
    CHECK(doctest::String(report.c_str()) == Contains(part));
  }
  // On streams of their own both start, unless a kernel that waits for the first blocks the only queue.
  const Operations first{reduce(0, 1), fill(0, 1, 1), reduce(1, 2)};
  const Operations second{reduce(1, 2), fill(0, 1, 2), reduce(0, 1)};
  CHECK_FALSE(find_deadlock(hand_plan({first, second}), 8));
  CHECK(doctest::String(find_deadlock(hand_plan({first, second}), 1).value_or("").c_str()) ==
        Contains("hardware queue"));
}

TEST_CASE("A host wait or an event can close a cycle") {
  const Operations other{reduce(1, 1), reduce(0, 1)};
  CHECK_FALSE(find_deadlock(hand_plan({{reduce(0, 1), reduce(1, 2)}, other}), 8));
  CHECK(doctest::String(
            find_deadlock(hand_plan({{reduce(0, 1), host_wait(1), reduce(1, 2)}, other}), 8).value_or("").c_str()) ==
        Contains("host"));
  CHECK(doctest::String(find_deadlock(hand_plan({{reduce(0, 1), record(1), wait(2), reduce(1, 2)}, other}), 8)
                            .value_or("")
                            .c_str()) == Contains("event"));
}

TEST_CASE("Sends block unless they are grouped with the receive") {
  const Operations blocking{transfer(true), transfer(false)};
  const Operations grouped{transfer(true, true), transfer(false)};
  CHECK(find_deadlock(hand_plan({blocking, blocking}), 8));
  CHECK_FALSE(find_deadlock(hand_plan({grouped, grouped}), 8));
  CHECK_FALSE(find_deadlock(hand_plan({blocking, {transfer(false), transfer(true)}}), 8));
}

TEST_CASE("Calls that do not match are reported") {
  CHECK(doctest::String(find_deadlock(hand_plan({{reduce(0, 0)}, {}}), 8).value_or("").c_str()) ==
        Contains("rank 0 issues 1 calls where rank 1 issues 0"));
  CHECK(doctest::String(find_deadlock(hand_plan({{reduce(0, 0, 8)}, {reduce(0, 0, 9)}}), 8).value_or("").c_str()) ==
        Contains("differs"));
}

TEST_CASE("Every planner's step passes the check, also on one hardware queue") {
  std::mt19937 random(2);
  for (int round = 0; round < 600; ++round) {
    const Job job = round % 2 == 0 ? testing::random_listed_job(random) : testing::random_parallel_job(random);
    INFO(to_json(to_value(job)));
    const Plan plan = make_plan(job, 8);
    REQUIRE_NOTHROW(check_plan(plan, 1));
  }
}

TEST_CASE("Without the waits of any stream that touches the optimizer's data, the check fails") {
  std::mt19937 random(3);
  int removed = 0;
  for (int round = 0; round < 150; ++round) {
    Job job = testing::random_listed_job(random);
    job.training.software = Software::native;  // The frameworks' host waits make some stream waits redundant.
    INFO(to_json(to_value(job)));
    const Plan plan = make_plan(job, 8);
    for (StreamId stream = 0; stream < std::ssize(plan.streams); ++stream) {
      Plan broken = plan;
      const auto waits_here = [&](const Operation& operation) {
        return operation.stream == stream && std::holds_alternative<WaitEvent>(operation.body);
      };
      if (std::erase_if(broken.programs.front().variants.front().operations, waits_here) == 0) continue;
      CAPTURE(plan.streams[stream]);
      CHECK(find_race(broken));
      ++removed;
    }
  }
  CHECK(removed > 300);
}

}  // namespace
}  // namespace stepcast
