#pragma once

#include <stdexcept>
#include <string>

namespace stepcast {

/// Where a value came from: a file and a line, or a flag such as `--set` (line 0).
struct Origin {
  std::string source;
  int line = 0;
};

/// "job.yaml:12", or the source alone where there is no line.
inline std::string to_string(const Origin& origin) {
  return origin.line > 0 ? origin.source + ":" + std::to_string(origin.line) : origin.source;
}

/// A check failed or no setting fits: exit status 1.
struct CheckFailure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// The user's input is wrong: exit status 2. The message names the place, the problem and the fix.
struct InputError : std::runtime_error {
  using std::runtime_error::runtime_error;
  InputError(const Origin& origin, const std::string& problem) : runtime_error(to_string(origin) + ": " + problem) {}
};

/// The machine or a peer failed: exit status 3.
struct MachineError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace stepcast
