#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "sim/base/notes.hpp"
#include "sim/formats/profiler_trace.hpp"
#include "sim/timeline/timeline.hpp"

namespace stepcast {

struct TracedCall {
  TracedCollective collective;
  SpanId span = no_span;
};

struct TracedRank {
  RankTrace trace;
  int rank = 0;
  std::vector<TracedCall> calls;     ///< Those that the step launched, in the order of their starts.
  double keeps_waiting_seconds = 0;  ///< The longest that a peer waited for it, summed over those calls.
};

/// One step of a set of traces. Each rank is one class of the timeline.
struct TracedRun {
  std::vector<TracedRank> ranks;  ///< Ascending.
  std::optional<int> world_size;
  std::optional<std::int64_t> number;  ///< Empty where the traces mark no steps, and stand as one.
  Timeline timeline;

  bool has_every_rank() const { return world_size == std::ssize(ranks); }
};

/// The step of that number, or else one of median length. Where the members of a collective are known, the time that
/// each waited for the last is told from the transfer. Throws InputError where the traces are not of one run.
TracedRun traced_run(std::vector<RankTrace> traces, std::optional<std::int64_t> number, Notes& notes);

/// The traces that a command line's word names: the file itself, or those in a folder. None where it is another kind
/// of file.
std::vector<std::string> trace_files_at(const std::string& path);

}  // namespace stepcast
