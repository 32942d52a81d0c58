#pragma once

#include <memory>
#include <span>
#include <vector>

#include "executor/load/model_load.hpp"
#include "executor/measure/machine.hpp"
#include "sim/base/rank_group.hpp"
#include "sim/cluster/calibration.hpp"

namespace stepcast::executor {

/// Times collectives on all groups of one shape at once, in bf16. Times are the slowest rank's.
class TrafficTimer {
 public:
  /// `works` is the compute that `overlap` runs beside them.
  TrafficTimer(const Machine& machine, GroupShape shape, std::span<const Work> works);

  struct Row {
    std::int64_t bytes = 0;
    Measured seconds;
  };
  /// Sizes grow fourfold, until a call is so long that its latency no longer counts or the buffers are full.
  std::vector<Row> sweep(CollectiveOp op);

  /// How many times as long two all-reduces on two communicators take as one alone.
  Measured concurrent_slowdown(const Row& alone);
  /// What it costs the host to queue an all-reduce.
  Measured launch_seconds();

  struct Overlap {
    Measured compute_slowdown;
    Measured transfer_slowdown;
  };
  /// Each is how many times as long the works, or these all-reduces, take while the other runs without pause.
  Overlap overlap(const Row& alone);

 private:
  PreparedExchange prepare(CollectiveOp op, std::int64_t bytes, int team = 0);
  void queue(PreparedExchange exchange, int count, int team = 0);
  void queue_compute(int count);
  /// Meets the other ranks, queues work by `issue`, and returns when `stream` ended it.
  template <class Issue>
  double time(Stream stream, const Issue& issue);

  const Machine& machine_;
  std::unique_ptr<Device> device_;
  int group_size_;
  std::int64_t largest_bytes_;
  std::span<const Work> works_;
  ModelLoad load_;
  const LoadList& head_start_;  ///< Keeps a GPU busy while the host queues what is timed.
  std::vector<Team> teams_;
  std::vector<Stream> streams_;
  Event start_;
  Event end_;
};

}  // namespace stepcast::executor
