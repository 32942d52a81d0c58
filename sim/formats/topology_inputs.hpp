#pragma once

#include "sim/base/file_ledger.hpp"
#include "sim/formats/topology_facts.hpp"
#include "sim/job/draft.hpp"

namespace stepcast {

/// Lays what topology files say over the draft's cluster, which may itself name such a file. cluster.topology then
/// holds the text of a cluster file, so that the job stands by itself. Does nothing where there are no such files.
void apply_topology_files(std::optional<TopologyFacts> facts, JobDraft& draft, const FileLedger& ledger);

/// Enters the cluster file that a value of cluster.topology names, and all that it extends. They are read again
/// wherever the job's Cluster is made, which is also where a fault in them is reported.
void enter_cluster_files(const Setting& topology, const FileLedger& ledger);

}  // namespace stepcast
