#pragma once

#include "cli/common/program.hpp"

namespace stepcast::cli {

/// The commands of `stepcast`, and those that it hands to other programs.
Program stepcast_program();

}  // namespace stepcast::cli
