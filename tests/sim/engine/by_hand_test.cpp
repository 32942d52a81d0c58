#include <doctest/doctest.h>

#include "sim/base/errors.hpp"
#include "sim/timeline/critical_path.hpp"
#include "tests/sim/engine/hand_plan.hpp"

namespace stepcast::testing {
namespace {

constexpr std::int64_t large = std::int64_t{1} << 28;

doctest::Approx exactly(double seconds) { return doctest::Approx(seconds).epsilon(1e-8).scale(1e-3); }

/// A 1 ms kernel, then an all-reduce on the side stream beside a second kernel; the main stream joins it.
std::vector<Operation> overlapped(double second_seconds) {
  return {kernel("first", ms),
          record(0),
          wait(0, 1),
          all_reduce("sum", large, 0, 1),
          record(1, 1),
          kernel("second", second_seconds),
          wait(1)};
}

TEST_CASE("a stream runs in order, and a slow host starves it") {
  HandPlan hand(1);
  hand.add_program({kernel("a", 3 * ms), kernel("b", ms), kernel("c", ms), kernel("d", ms)});
  CHECK(hand.predict().seconds == exactly(6 * ms));

  // Issued at 2, 4, 6 and 8 ms: a runs from 2 to 5, b to 6, c to 7, and d from 8 to 9.
  hand.host_costs().launch = 2 * ms;
  const StepPrediction step = hand.predict();
  CHECK(step.seconds == exactly(9 * ms));
  CHECK(step.breakdown[Activity::host] == exactly(3 * ms));
  const Timeline timeline = hand.trace();
  CHECK(span_named(timeline, "b").cause == Cause::stream);
  CHECK(span_named(timeline, "d").cause == Cause::launch);
  CHECK(span_named(timeline, "d").start == to_picoseconds(8 * ms));
}

TEST_CASE("the host runs ahead, but not past a wait") {
  HandPlan hand(1);
  hand.host_costs().launch = ms;
  hand.add_program({kernel("a", 5 * ms), {.body = HostWait{}, .name = "read"}, kernel("b", ms)});
  CHECK(hand.predict().seconds == exactly((1 + 5 + 1 + 1) * ms));
}

TEST_CASE("the host runs ahead by about 1024 launches") {
  // 4000 kernels of 1 ms, then 2 s of host work. An unbounded host would hide all of it.
  HandPlan hand(1);
  hand.host_costs().optimizer_step = 2;
  hand.workload->blocks = {{{kernel("layer", ms)}}};
  hand.add_program({{Call{.end = 1, .repeat = 4000}}, {HostWork{HostTask::optimizer_step}}, kernel("update", ms)});
  CHECK(hand.predict().seconds == doctest::Approx(4 - 1.024 + 2).epsilon(0.001));
}

TEST_CASE("kernels on two streams share the GPU") {
  HandPlan hand(1);
  hand.add_program({kernel("short", ms, 1), record(0, 1), kernel("long", 3 * ms), wait(0)});
  CHECK(hand.predict().seconds == exactly(4 * ms));
  CHECK(span_named(hand.trace(), "short").end == to_picoseconds(2 * ms));
}

TEST_CASE("traffic counts only where no kernel hides it") {
  HandPlan hand(16);
  hand.add_program(overlapped(ms));
  const double traffic = hand.price(large).seconds();
  REQUIRE(traffic > ms);
  const StepPrediction step = hand.predict();
  CHECK(step.seconds == exactly(ms + traffic));
  CHECK(step.breakdown[Activity::compute] == exactly(2 * ms));
  CHECK(step.breakdown[Activity::exposed_gradient_sync] == exactly(traffic - ms));

  const Timeline timeline = hand.trace();
  std::vector<std::string> path;
  for (const SpanId id : critical_path(timeline)) {
    if (timeline.spans[id].kind != SpanKind::host) path.push_back(timeline.text(timeline.spans[id].name));
  }
  CHECK(path == std::vector<std::string>{"first", "sum"});
  CHECK(span_named(timeline, "sum").bytes == large);
}

TEST_CASE("with a stated slowdown of 1.76, an overlapped 1.18 ms kernel takes 2.08 ms") {
  HandPlan hand(16);
  hand.job.training.overlap_slowdown = 1.76;
  hand.add_program(overlapped(1.18 * ms));
  REQUIRE(hand.price(large).seconds() > 2.1 * ms);
  CHECK(hand.predict().breakdown[Activity::compute_slowed_by_overlap] == exactly(0.76 * 1.18 * ms));
  const Timeline timeline = hand.trace();
  const Span& second = span_named(timeline, "second");
  CHECK(to_seconds(second.duration()) == exactly(1.76 * 1.18 * ms));
  CHECK(timeline.text(second.slowed_by) == "sum");
}

TEST_CASE("a collective holds its SMs also while it waits, and fewer channels cost bandwidth") {
  const auto plan_with = [](int channels) {
    HandPlan hand(8);
    hand.job.training.overlap_slowdown = 0;
    hand.job.env.nccl_max_nchannels = channels;
    const Operation gemm{Kernel{Gemm{16384, 16384, 4096}}, "gemm", Purpose::forward};
    hand.add_program({all_reduce("sum", large, 0, 1), record(0, 1), gemm, wait(0)}, 7);
    hand.add_program({kernel("late", 100 * ms), all_reduce("sum", large, 0, 0)}, 1);
    return hand;
  };
  const auto stretch = [](const HandPlan& hand) {
    const Timeline timeline = hand.trace();
    const Span& gemm = span_named(timeline, "gemm");
    return to_seconds(gemm.duration()) / to_seconds(gemm.duration() - gemm.slowed);
  };
  CHECK(plan_with(16).predict().peak_collective_sms == 16);
  CHECK(stretch(plan_with(16)) >= 1.17);
  CHECK(stretch(plan_with(2)) < stretch(plan_with(16)));
  CHECK(plan_with(2).predict().seconds > plan_with(16).predict().seconds);
}

TEST_CASE("a kernel that saturates memory slows the collective beside it") {
  HandPlan hand(8);
  hand.job.env.nccl_max_nchannels = 4;
  const Operation copy{Kernel{MemoryPass{std::int64_t{1} << 37}}, "copy"};
  hand.add_program({all_reduce("sum", large, 0, 1), record(0, 1), copy, wait(0)});
  const Timeline timeline = hand.trace();
  CHECK(to_seconds(span_named(timeline, "sum").duration()) > 1.02 * hand.price(large).seconds());
}

TEST_CASE("one communicator runs one call at a time, and two share the links fairly") {
  const auto step_with = [](CommunicatorId second) {
    HandPlan hand(16);
    hand.add_program({all_reduce("a", large, 0, 1), all_reduce("b", large, second, 2), record(0, 1), record(1, 2),
                      wait(0), wait(1)});
    return hand;
  };
  const CollectivePrice alone = step_with(0).price(large);
  CHECK(step_with(0).predict().seconds == exactly(2 * alone.seconds()));
  CHECK(span_named(step_with(0).trace(), "b").cause == Cause::communicator);

  const Cluster cluster(step_with(1).job.cluster);
  double wire_seconds = 0;
  for (const LinkShare& share : CommunicatorCost(cluster, {0, 16, 1}, {}).links_on_node(CollectiveOp::all_reduce, 0)) {
    wire_seconds = std::max(wire_seconds, alone.bytes_on(share) / cluster.link_bytes_per_second(share.link));
  }
  REQUIRE(2 * wire_seconds > alone.transfer_seconds);
  const Timeline shared = step_with(1).trace();
  CHECK(span_named(shared, "a").end == span_named(shared, "b").end);
  CHECK(to_seconds(shared.step_time()) == exactly(alone.latency_seconds + 2 * wire_seconds));
}

TEST_CASE("with one hardware queue kernels start in launch order, and the blocker is named") {
  HandPlan hand(16);
  hand.add_program({all_reduce("first sum", large, 0, 1), all_reduce("second sum", large, 0, 1), record(0, 1),
                    kernel("gemm", 20 * ms), wait(0)});
  const double traffic = hand.price(large).seconds();
  REQUIRE(2 * traffic < 20 * ms);
  CHECK(hand.predict().seconds == exactly(20 * ms));

  // The kernel may start once the second sum has, and then overlaps it.
  hand.job.env.cuda_device_max_connections = 1;
  const StepPrediction step = hand.predict();
  CHECK(step.seconds == exactly(traffic + 20 * ms));
  REQUIRE(step.queue_delays.size() == 1);
  CHECK(step.queue_delays[0].delayed == "gemm");
  CHECK(step.queue_delays[0].blocker == "second sum");
  CHECK(step.queue_delays[0].seconds == exactly(traffic));
  const Timeline timeline = hand.trace();
  CHECK(span_named(timeline, "gemm").cause == Cause::queue);
  CHECK(&timeline.spans[span_named(timeline, "gemm").waited_for] == &span_named(timeline, "second sum"));
}

TEST_CASE("one rank that is 50 ms late adds 50 ms of waiting, and is named") {
  HandPlan hand(8);
  const std::vector<Operation> on_time{kernel("backward", 10 * ms), all_reduce("sum", large, 0, 0)};
  hand.add_program(on_time, 5);
  hand.add_program({on_time[0], kernel("pause", 50 * ms), on_time[1]}, 1);
  hand.add_program(on_time, 2);
  const double traffic = hand.price(large).seconds();
  const StepPrediction step = hand.predict();
  CHECK(step.seconds == exactly(60 * ms + traffic));
  CHECK(step.breakdown[Activity::waiting_for_peer] == exactly(50 * ms * 7 / 8));
  CHECK(step.breakdown[Activity::exposed_gradient_sync] == exactly(traffic));
  REQUIRE(step.late_ranks.size() == 1);
  CHECK(step.late_ranks[0].rank == 5);

  const Timeline timeline = hand.trace();
  const Span& sum = span_named(timeline, "sum");
  CHECK(sum.waiting == to_picoseconds(50 * ms));
  CHECK(timeline.class_of(timeline.spans[sum.late_peer]).first_rank == 5);
}

TEST_CASE("a slow link stretches the transfer, and is named") {
  HandPlan hand(32);
  hand.add_program({all_reduce("sum", large, 0, 0)});
  const double healthy = hand.predict().seconds;
  hand.job.cluster.slow_links = {{2, "nic3", 4}};
  const StepPrediction step = hand.predict();
  CHECK(step.seconds > 2 * healthy);
  CHECK(step.limits.at(0).limit.starts_with("node 2 nic3"));
}

TEST_CASE("a gather that runs into the next step belongs to the period") {
  // Each step waits for the previous one's traffic after its first kernel.
  HandPlan hand(16);
  hand.add_program({kernel("embedding", ms), wait(1), kernel("layers", 5 * ms), record(0), wait(0, 1),
                    all_reduce("gather", large, 0, 1), record(1, 1)});
  CHECK(hand.predict().seconds == exactly(5 * ms + hand.price(large).seconds()));
  CHECK(to_seconds(hand.trace().step_time()) == exactly(hand.predict().seconds));
}

TEST_CASE("waiting for another stage is the bubble") {
  HandPlan hand(2);
  hand.add_program(
      {kernel("forward", 2 * ms), transfer(true, 1, large), transfer(false, 1, large), kernel("backward", 4 * ms)}, 1,
      0);
  hand.add_program({transfer(false, -1, large), kernel("both", 6 * ms), transfer(true, -1, large)}, 1, 1);
  const double send = SendCost(Cluster(hand.job.cluster), 0, 1, {}).price(large).seconds();
  const StepPrediction step = hand.predict();
  CHECK(step.seconds == exactly(12 * ms + 2 * send));
  CHECK(step.breakdown[Activity::pipeline_bubble] == exactly(6 * ms));
  CHECK(step.breakdown[Activity::exposed_pipeline] == exactly(2 * send));
  CHECK(step.late_ranks.empty());
}

TEST_CASE("the step time is the mean over the variants") {
  HandPlan hand(1);
  hand.add_program({kernel("usual", ms)});
  auto& variants = hand.plan.programs[0].variants;
  variants.insert(variants.begin(), {{8, {kernel("rare", 17 * ms)}}, {4, {kernel("less rare", 9 * ms)}}});
  CHECK(hand.predict().seconds == exactly((17 + 9 + 6) * ms / 8));
  CHECK(hand.trace().step_time() == to_picoseconds(ms));
}

TEST_CASE("collectives in opposite orders on one stream are a deadlock") {
  HandPlan hand(2);
  hand.add_program({all_reduce("norms", 8, 0, 0), all_reduce("weights", 8, 1, 0)}, 1);
  hand.add_program({all_reduce("weights", 8, 1, 0), all_reduce("norms", 8, 0, 0)}, 1);
  CHECK_THROWS_WITH_AS(hand.predict(), doctest::Contains("rank 1"), CheckFailure);
}

TEST_CASE("a step too long to count is refused") {
  HandPlan hand(1);
  hand.add_program({kernel("for ever", 1e9)});
  CHECK_THROWS_AS(hand.predict(), InputError);
}

}  // namespace
}  // namespace stepcast::testing
