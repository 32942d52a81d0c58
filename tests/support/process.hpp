#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "sim/base/value.hpp"

namespace stepcast::testing {

struct Finished {
  int status = 0;  ///< 128 plus the signal where one ended the program.
  std::string out;
  std::string err;

  /// Standard output as JSON. Throws, quoting standard error, unless the status is 0.
  Value json() const;
};

/// Runs a program to its end, with nothing on standard input.
Finished run_process(const std::filesystem::path& program, const std::vector<std::string>& arguments);

/// Runs the `stepcast` of this build.
Finished run_stepcast(const std::vector<std::string>& arguments);

}  // namespace stepcast::testing
