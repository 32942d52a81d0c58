#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace stepcast {
inline namespace api {

// Simulating and tuning from a program. See docs/install.md. Nothing is printed, and threads may call at once.

/// A command line, without the command.
struct Request {
  std::vector<std::string> files = {};     ///< Merged left to right.
  std::string cluster = {};                ///< A preset or a cluster file, in place of the files' own.
  int gpus = 0;                            ///< 0 leaves the files' own.
  std::vector<std::string> settings = {};  ///< As for `--set`: "optimizer.kind=lamb".
  std::vector<std::string> flags = {};     ///< The command's own, word by word: "--time-budget", "30".
  /// Contents for names in `files`, which are then not looked for on disk.
  std::map<std::string, std::string> texts = {};
  /// Called on the calling thread during long work, at most 20 times a second. `total` is 0 where it is not known.
  /// What it throws ends the work, and reaches the caller.
  std::function<void(const std::string& label, std::int64_t done, std::int64_t total)> on_progress = {};
};

/// What a command prints under `--json`.
struct Report {
  std::string json = {};
  std::vector<std::string> warnings = {};

  // A path is such as "memory.peak_bytes" or "rows.0.step_seconds". A wrong one throws std::out_of_range.

  double number(const std::string& path) const;
  /// Text as it is, and anything else as JSON.
  std::string text(const std::string& path) const;
};

/// Its message is the command's.
class Error : public std::runtime_error {
 public:
  /// The values are the command's exit statuses.
  enum class Kind { check_failed = 1, bad_input = 2, machine_failed = 3 };

  Error(Kind kind, const std::string& message, Report report = {});

  Kind kind() const { return kind_; }
  /// What the command had found by then, such as what would help where no setting fits. It may be empty.
  const Report& report() const { return *report_; }

 private:
  Kind kind_;
  std::shared_ptr<const Report> report_;
};

/// Any command that needs neither a device nor a display, such as "explain" or "sweep".
Report call(const std::string& command, const Request& request);

struct Prediction {
  double step_seconds = 0;
  std::int64_t peak_bytes = 0;  ///< Of the fullest GPU.
  bool fits = false;
  Report report = {};
};

Prediction simulate(const Request& request);

struct Recommendation {
  double step_seconds = 0;
  double baseline_step_seconds = 0;  ///< With the settings that were given.
  std::int64_t peak_bytes = 0;
  std::string job = {};  ///< The text of a job file.
  Report report = {};
};

Recommendation tune(const Request& request);

/// Such as "0.1.0".
const char* version();

}  // namespace api
}  // namespace stepcast
