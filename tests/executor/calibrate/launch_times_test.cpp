#include "executor/measure/launch_times.hpp"

#include <doctest/doctest.h>

#include <cmath>

#include "tests/executor/validate/machines.hpp"

namespace stepcast::executor {
namespace {

/// A host that takes `slowdown(now)` times as long for a pass that starts `now` seconds in.
LaunchTimes times_on_host(const std::function<double(double now)>& slowdown) {
  double now = 0;
  return sustained_launch_times([&] {
    const double factor = slowdown(now);
    now += 2e-3 * factor;
    return LaunchedPass{{4e-6 * factor, 8e-6 * factor, 13e-6 * factor, 3e-7 * factor}, 2e-3 * factor};
  });
}

void check_undisturbed(const LaunchTimes& times) {
  CHECK(times.kernel_seconds == 4e-6);
  CHECK(times.gemm_seconds == 8e-6);
  CHECK(times.attention_seconds == 13e-6);
  CHECK(times.event_seconds == 3e-7);
}

TEST_CASE("Neither a core that is slow to wake nor a short disturbance moves the launch costs") {
  check_undisturbed(times_on_host([](double now) { return now < 0.3 ? 1.5 : 1; }));
  check_undisturbed(times_on_host([](double now) { return now > 0.3 && now < 0.4 ? 3 : 1; }));
}

TEST_CASE("A host that stays slow is measured as slow") {
  CHECK(times_on_host([](double now) { return now < 0.1 ? 1 : 2; }).gemm_seconds == 16e-6);
}

TEST_CASE("Every rank gets a time for each kind of launch") {
  for (const LaunchTimes& times : testing::on_ranks(2, time_launches)) {
    for (const double seconds :
         {times.kernel_seconds, times.gemm_seconds, times.attention_seconds, times.event_seconds})
      CHECK((seconds > 0 && std::isfinite(seconds)));
  }
}

}  // namespace
}  // namespace stepcast::executor
