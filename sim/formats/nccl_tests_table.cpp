#include "sim/formats/nccl_tests_table.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "sim/job/job.hpp"

namespace stepcast {
namespace {

using enum CollectiveOp;

/// Half of the last printed digit of a bandwidth.
constexpr double rounding = 0.005;

std::optional<CollectiveOp> op_of_program(const std::string& program) {
  for (const CollectiveOp op : {all_reduce, reduce_scatter, all_gather, alltoall, sendrecv, broadcast}) {
    if (name_of(op) == program) return op;
  }
  return std::nullopt;
}

bool is_split(const NcclTestsRow& row) { return row.buffer_bytes > 0 && row.bytes > row.buffer_bytes; }

std::optional<CollectiveOp> op_of_columns(const NcclTestsTable& table, const NcclTestsRow& row, Notes& notes) {
  const bool reduces = !row.redop.empty() && row.redop != "none";
  // Sends cannot run in place, so that half of their rows is never checked.
  const bool sends = row.checked && !row.checked_in_place;
  if (row.has_root) return !reduces && !is_split(row) ? std::optional(broadcast) : std::nullopt;
  const auto assume = [&](CollectiveOp op, CollectiveOp other) {
    notes.assumptions.push_back(fmt::format("{} is {}, but its columns would also fit {}; --op says which",
                                            to_string(table.origin), name_of(op), name_of(other)));
    return op;
  };
  if (is_split(row)) {
    if (reduces) return reduce_scatter;
    if (sends || (row.redop.empty() && table.has_redop_column)) return alltoall;
    return row.checked || row.redop.empty() ? all_gather : assume(all_gather, alltoall);
  }
  if (row.bus_rate > row.algorithm_rate + 2 * rounding) return all_reduce;
  if (sends || !reduces || (table.hosts.size() > 2 && row.algorithm_rate > 10 * rounding)) return sendrecv;
  return row.checked ? all_reduce : assume(all_reduce, sendrecv);
}

/// 0 unless the row fits one number of ranks alone.
int ranks_of_columns(std::optional<CollectiveOp> op, const NcclTestsRow& row) {
  if (is_split(row)) return static_cast<int>(std::min<std::int64_t>(row.bytes / row.buffer_bytes, max_ranks));
  if (op != all_reduce || row.algorithm_rate <= rounding) return 0;
  const auto ranks_at = [](double ratio) { return ratio < 2 ? 2 / (2 - ratio) : HUGE_VAL; };
  const double least = std::ceil(ranks_at((row.bus_rate - rounding) / (row.algorithm_rate + rounding)));
  const double most = std::floor(ranks_at((row.bus_rate + rounding) / (row.algorithm_rate - rounding)));
  return least == most && least <= max_ranks ? static_cast<int>(least) : 0;
}

}  // namespace

MeasuredSweep sweep_of(const NcclTestsTable& table, Notes& notes) {
  const NcclTestsRow& fastest = *std::ranges::max_element(
      table.rows, {}, [](const NcclTestsRow& row) { return std::pair(row.algorithm_rate, row.bytes); });
  MeasuredSweep sweep{.origin = table.origin, .gpu = table.gpu};
  sweep.op = table.program.empty() ? op_of_columns(table, fastest, notes) : op_of_program(table.program);
  const int listed = table.hosts.empty() ? 0 : static_cast<int>(table.hosts.rbegin()->first) + 1;
  const int computed = ranks_of_columns(sweep.op, fastest);
  sweep.ranks = computed > 0 ? computed : listed;
  if (listed > 0 && computed > 0 && computed != listed) {
    notes.warnings.push_back(fmt::format("{} lists {} ranks, but its columns are those of {}, which is what counts",
                                         to_string(table.origin), listed, computed));
  } else if (std::ssize(table.hosts) == listed) {
    sweep.nodes = table.nodes;
  }
  for (const NcclTestsRow& row : table.rows) sweep.rows.push_back({row.bytes, row.time_us});
  return sweep;
}

}  // namespace stepcast
