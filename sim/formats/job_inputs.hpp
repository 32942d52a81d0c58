#pragma once

#include <optional>
#include <span>
#include <string>

#include "sim/base/file_ledger.hpp"
#include "sim/job/draft.hpp"

namespace stepcast {

/// Recognises each file by its content and merges them left to right, then applies the KEY=VALUE `assignments`.
/// An assignment that is no job key may be a Hydra override of a NeMo file or a variable of a launch script.
/// `cluster`, the value of --cluster, comes between the two. Topology files are laid over whatever cluster is named.
/// The ledger learns of every file that these lead to.
JobDraft read_job_inputs(std::span<const std::string> paths, std::span<const std::string> assignments,
                         const std::optional<std::string>& cluster = {}, const FileLedger& ledger = {});

}  // namespace stepcast
