#pragma once

#include <string_view>

namespace stepcast::executor {

struct Launched {
  int count = 1;
  std::string_view variable;  ///< Of the environment, which says so.
};

/// How many processes mpirun or srun has started together with this one.
Launched launched_for_mpi();
/// The same, or torchrun.
Launched launched_processes();

}  // namespace stepcast::executor
