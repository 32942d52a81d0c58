#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "sim/base/notes.hpp"
#include "sim/cluster/cluster_spec.hpp"
#include "sim/cluster/measured_sweep.hpp"

namespace stepcast {

struct NcclTestsLog {
  std::vector<MeasuredSweep> sweeps;
  std::optional<NetworkKind> network;  ///< Where NCCL_DEBUG=INFO or the command line shows it.
};

/// The out-of-place times of each table in the output of nccl-tests, whatever a launcher or NCCL printed among them.
/// Throws InputError where there is none.
NcclTestsLog read_nccl_tests(std::string_view text, const std::string& source, Notes& notes);

/// The preset that has the log's GPUs and network, or nothing.
std::string likely_preset(const NcclTestsLog& log);

}  // namespace stepcast
