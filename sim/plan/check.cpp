#include "sim/plan/check.hpp"

#include "sim/base/errors.hpp"

namespace stepcast {

void check_plan(const Plan& plan, int queue_count) {
  if (const auto race = find_race(plan)) throw CheckFailure(*race);
  if (const auto deadlock = find_deadlock(plan, queue_count)) throw CheckFailure(*deadlock);
}

}  // namespace stepcast
