#pragma once

#include "sim/base/value.hpp"
#include "sim/cluster/cluster.hpp"
#include "sim/job/job.hpp"
#include "sim/plan/plan.hpp"
#include "sim/timeline/timeline.hpp"

namespace stepcast::cli {

inline bool is_sparse(const Plan& plan) { return plan.programs.front().sparse != nullptr; }

/// The scheme, its expected bytes against dense, and each group with its phases in `timeline`, which may be empty.
Value sparse_json(const Plan& plan, const Timeline& timeline);
/// The same, with the time of a dense step.
Value predicted_sparse_json(const Job& job, const Cluster& cluster, const Plan& plan, const Timeline& timeline);

/// Prints either, with whatever a run has added to it.
void print_sparse(const Value& report, double step_seconds);

}  // namespace stepcast::cli
