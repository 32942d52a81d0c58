#pragma once

#include "sim/base/notes.hpp"
#include "sim/job/draft.hpp"
#include "sim/job/job.hpp"

namespace stepcast {

/// What a command cannot do without.
struct Needs {
  bool model = true;
  bool topology = true;
  bool gpus = true;  ///< Without a count, `cluster.gpus` and an unstated `batch.global` stay 0.
};

/// Fills in the defaults and checks every rule, throwing an InputError that names the place, the key and the fix.
/// Appends to `notes` the draft's own notes, the assumptions made, and a warning for each setting without effect.
///
/// Three defaults stay 0 for the planners: `dwu_group_size` and `distributed_size`, which may depend on the size of
/// a node, and Megatron's `bucket_size`.
Job resolve(const JobDraft& draft, Notes& notes, Needs needs = {});

/// A job file with the user's own keys, plus whatever else it takes to resolve to `job`. It can be saved anywhere:
/// the path of a cluster file is absolute.
Value job_file_of(const JobDraft& draft, const Job& job);

}  // namespace stepcast
