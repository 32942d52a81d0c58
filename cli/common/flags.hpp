#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/command.hpp"
#include "sim/base/document.hpp"
#include "sim/job/setting.hpp"

namespace stepcast::cli {

/// The flag's value, to be read as a number or a choice with an error that names the flag.
inline std::optional<Setting> setting_of(const Arguments& arguments, const std::string& flag) {
  const auto text = arguments.value(flag);
  return text ? std::optional(Setting{"the value", parse_scalar(*text), {flag}}) : std::nullopt;
}

/// Of a flag that may be repeated.
inline std::vector<std::string> values_of(const Arguments& arguments, const std::string& flag) {
  return arguments.has(flag) ? arguments.flags.at(flag) : std::vector<std::string>{};
}

/// What --threads says, or 0.
inline int thread_count(const Arguments& arguments) {
  constexpr int most_threads = 1024;
  const auto text = arguments.value("--threads");
  return text ? static_cast<int>(Setting{"the count", parse_scalar(*text), {"--threads"}}.integer(1, most_threads)) : 0;
}

}  // namespace stepcast::cli
