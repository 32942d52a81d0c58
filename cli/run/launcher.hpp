#pragma once

#include <string>
#include <vector>

namespace stepcast::cli {

/// What a rank exits with when a check fails: 1, unless `launch_ranks` has to tell that from mpiexec's own 1.
int check_failure_status();
/// Likewise for a rank that was told to end, and has saved: as a shell reports SIGTERM.
int stopped_status();

/// Runs this program again with `words`, on so many ranks of this machine, and ends with their exit status. No rank
/// outlives it. Where the ranks `save`, any ending signal but Ctrl-C leaves them the time for that.
[[noreturn]] void launch_ranks(int ranks, const std::vector<std::string>& words, bool save);

}  // namespace stepcast::cli
