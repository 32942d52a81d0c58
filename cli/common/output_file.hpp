#pragma once

#include <optional>
#include <string>

#include "cli/command.hpp"

namespace stepcast::cli {

/// The path that a flag names for writing, if it is given. Call it before reading any input: a path that cannot be
/// written is an InputError at once, and one that is also an input as soon as that is read.
std::optional<std::string> output_path(const Arguments& arguments, const std::string& flag);

}  // namespace stepcast::cli
