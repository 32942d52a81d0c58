#include "sim/engine/rank_window.hpp"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <set>
#include <span>

#include "sim/base/units.hpp"

namespace stepcast::engine {
namespace {

bool nested(std::int64_t one, std::int64_t other) { return one % other == 0 || other % one == 0; }

/// On a healthy machine: the smallest shift that maps it and each shape's groups onto themselves, or 0.
int shifting_period(std::int64_t period, std::span<const std::int64_t> lengths, int program_ranks) {
  while (period < program_ranks) {
    const auto misfit = std::ranges::find_if(lengths, [&](std::int64_t length) { return !nested(length, period); });
    if (misfit == lengths.end()) return program_ranks % period == 0 ? static_cast<int>(period) : 0;
    period = std::lcm(period, *misfit);
  }
  return 0;
}

/// The smallest period such that every group lies within one or reaches into all, or 0. Any two regular periods can
/// then change places, whatever the others are like.
int swapping_period(std::int64_t period, std::span<const std::int64_t> lengths, const TrafficPattern& pattern) {
  const int program_ranks = pattern.programs.front().rank_count;
  for (const Route& route : pattern.routes) {
    // Sends round a whole program tell its periods apart by their distance.
    const GroupShape shape = route.shape;
    if (!route.is_collective() && shape.stride < program_ranks && shape.stride * shape.size >= program_ranks) return 0;
  }
  for (const std::int64_t length : lengths) {
    if (length < program_ranks && period < program_ranks) period = std::lcm(period, length);
  }
  const bool aligned = pattern.programs.size() == 1 || program_ranks % period == 0;
  return period < program_ranks && aligned ? static_cast<int>(period) : 0;
}

int find_period(const Cluster& cluster, const TrafficPattern& pattern) {
  const int program_ranks = pattern.programs.front().rank_count;
  for (const ProgramRanks& program : pattern.programs) {
    if (program.rank_count != program_ranks) return 0;
  }
  std::vector<std::int64_t> lengths;
  for (const Route& route : pattern.routes) {
    lengths.push_back(route.shape.stride);
    lengths.push_back(std::int64_t{route.shape.stride} * route.shape.size);
  }
  if (!std::ranges::all_of(lengths, [&](std::int64_t length) { return nested(length, program_ranks); })) return 0;
  const bool healthy = cluster.straggler_ranks().empty() && cluster.slow_link_nodes().empty();
  const int period = healthy ? shifting_period(cluster.period_ranks(), lengths, program_ranks) : 0;
  return period > 0 ? period : swapping_period(cluster.period_ranks(), lengths, pattern);
}

}  // namespace

RankWindow::RankWindow(const Cluster& cluster, const TrafficPattern& pattern, bool all_ranks)
    : period_(all_ranks ? 0 : find_period(cluster, pattern)) {
  for (const ProgramRanks& program : pattern.programs) {
    first_ranks_.push_back(program.first_rank);
    rank_count_ += program.rank_count;
  }
  if (period_ > 0) keep_periods(cluster, pattern.programs.front().rank_count);
}

void RankWindow::keep_periods(const Cluster& cluster, int program_ranks) {
  const auto period_count = static_cast<int>(ceil_div(program_ranks, period_));
  const int missing_ranks = period_count * period_ - program_ranks;
  std::set<int> kept;
  if (missing_ranks > 0) kept.insert(period_count - 1);
  for (const int rank : cluster.straggler_ranks()) kept.insert(rank % program_ranks / period_);
  for (const int node : cluster.slow_link_nodes())
    kept.insert(node * cluster.gpus_per_node() % program_ranks / period_);
  regular_count_ = period_count - static_cast<int>(kept.size());
  if (regular_count_ > 0) {
    for (regular_ = 0; kept.contains(regular_);) ++regular_;
    kept.insert(regular_);
  }
  kept_.assign(kept.begin(), kept.end());
  program_slots_ = static_cast<int>(kept_.size()) * period_ - missing_ranks;
}

int RankWindow::rank_at(int slot) const {
  if (period_ == 0) return slot;
  const int within = slot % program_slots_;
  return first_ranks_[slot / program_slots_] + kept_[within / period_] * period_ + within % period_;
}

int RankWindow::slot_of(int rank) const {
  if (period_ == 0) return rank;
  const int program = program_of(rank);
  const int within = rank - first_ranks_[program];
  const auto own = std::ranges::lower_bound(kept_, within / period_);
  const int place = own != kept_.end() && *own == within / period_ ? static_cast<int>(own - kept_.begin()) : regular_;
  return program * program_slots_ + place * period_ + within % period_;
}

int RankWindow::program_of(int rank) const {
  return static_cast<int>(std::ranges::upper_bound(first_ranks_, rank) - first_ranks_.begin()) - 1;
}

}  // namespace stepcast::engine
