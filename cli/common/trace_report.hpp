#pragma once

#include <string>
#include <vector>

#include "cli/command.hpp"
#include "sim/base/value.hpp"
#include "sim/formats/traced_run.hpp"

namespace stepcast::cli {

/// The traces that the command line's files name, which it takes out of `arguments.files`. Reading them is long work.
std::vector<std::string> take_trace_files(Arguments& arguments);
std::vector<RankTrace> read_traces(const std::vector<std::string>& paths, const Arguments& arguments);

/// The keys `ranks`, `world_size`, `step` and `late_rank`.
Value traces_json(const TracedRun& run);

void print_ranks(const TracedRun& run);
/// Those of the first rank.
void print_collectives(const TracedRun& run);

}  // namespace stepcast::cli
