#pragma once

#include "executor/run/backend.hpp"
#include "executor/run/run.hpp"

namespace stepcast::cli {

struct FinishedRun {
  const executor::LocalJob& local;
  const executor::RunOptions& options;
  executor::Backend backend;
  executor::DeviceInfo device;
  executor::RunReport report;
};

void print_run(const FinishedRun& run, bool json);

}  // namespace stepcast::cli
