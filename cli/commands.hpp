#pragma once

#include "cli/command.hpp"
#include "cli/common/program.hpp"

namespace stepcast::cli {

// Each is defined in the file of its name, and listed in commands.cpp.

Command explain_command();
Command collective_command();
Command diagnose_command();
Command topology_command();
Command calibrate_command();
Command plan_command();
Command schema_command();
Command simulate_command();
Command sweep_command();
Command tune_command();

/// The commands of `stepcast`, and those that it hands to other programs.
Program stepcast_program();

}  // namespace stepcast::cli
