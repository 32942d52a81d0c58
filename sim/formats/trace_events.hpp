#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace stepcast {

/// The parts of one event of a Chrome trace that stepcast reads.
struct TraceEvent {
  std::string phase;
  std::string category;
  std::string name;
  std::string process;
  std::string thread;
  double start_us = 0;
  double duration_us = 0;
  // From its arguments.
  std::int64_t correlation = -1;  ///< Joins a kernel to the call that launched it.
  std::int64_t elements = 0;      ///< The larger of a collective's input and output, or an operator's first input.
  std::string type;
  std::string collective;
  int group_size = 0;
  std::string group;  ///< The members, as text.
  std::string group_description;
  std::string purpose;  ///< This and the next are in stepcast's own traces.
  double waiting_us = 0;
  double blocks_per_sm = 0;
  std::optional<std::int64_t> allocated_bytes;  ///< The allocator's total after this event.
  bool on_gpu = false;                          ///< Whose allocator that is.
};

struct TraceHeader {
  std::optional<int> rank;
  std::optional<int> world_size;
  double step_us = 0;  ///< One of stepcast's own traces holds one step, of this length.
};

/// Told how many of the file's bytes are read.
using ReadProgress = std::function<void(std::int64_t done, std::int64_t total)>;

/// Whether the file, gzipped or not, starts like a Chrome trace.
bool is_trace_file(const std::string& path);

/// Streams a Chrome trace of any size, gzipped or not, through `visit`. Throws InputError.
TraceHeader read_trace_events(const std::string& path, const std::function<void(TraceEvent&)>& visit,
                              const ReadProgress& progress = {});

}  // namespace stepcast
