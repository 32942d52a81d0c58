#pragma once

#include "executor/validate/verdict.hpp"
#include "sim/base/value.hpp"

namespace stepcast::cli {

struct ContestReport {
  const executor::Contest& contest;
  const executor::Verdict& verdict;
  const Cluster& cluster;
  executor::ContestOptions options;
  int ranks = 0;  ///< That ran.
};

void print_contest(const ContestReport& report);
Value contest_json(const ContestReport& report);

}  // namespace stepcast::cli
