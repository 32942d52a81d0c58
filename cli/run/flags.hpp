#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/command.hpp"
#include "executor/run/backend.hpp"
#include "executor/run/run.hpp"

namespace stepcast::cli {

struct LaunchFlags {
  std::optional<executor::Backend> backend;
  std::optional<int> ranks;
  double timeout_seconds = executor::default_timeout_seconds;
};

LaunchFlags read_launch_flags(const Arguments& arguments);

std::vector<Flag> run_flags();
executor::RunOptions read_run_options(const Arguments& arguments);

/// The words that give another process the same arguments.
std::vector<std::string> words_of(const std::string& command, const Arguments& arguments);

}  // namespace stepcast::cli
