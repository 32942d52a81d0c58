#pragma once

#include <optional>
#include <string>

#include "cli/command.hpp"
#include "sim/base/collective_op.hpp"
#include "sim/formats/topology_facts.hpp"

namespace stepcast::cli {

struct ClusterInput {
  std::optional<TopologyFacts> facts;  ///< What topology files say, if any were given.
  std::optional<ClusterSpec> spec;     ///< Empty where nothing hints at the GPU.
  Notes notes;
};

/// Reads a command line whose files are all presets, cluster files or topology files, and whose --set keys are those
/// of a cluster file.
ClusterInput load_cluster_input(const Arguments& arguments);

/// Writes only what differs from the preset that the cluster started from. It takes its name from the file's.
void write_cluster_file(ClusterSpec spec, const std::string& path);

/// What --op names; an all-reduce without it.
CollectiveOp collective_op_of(const Arguments& arguments);

}  // namespace stepcast::cli
