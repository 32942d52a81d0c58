#pragma once

#include <string>
#include <vector>

#include "sim/base/notes.hpp"
#include "sim/job/draft.hpp"
#include "sim/job/hardware.hpp"
#include "sim/job/job.hpp"
#include "sim/job/keys.hpp"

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

/// `resolve` for many edits of one draft, in microseconds each: the draft and its cluster's file are read once, so no
/// edit may name other hardware. It leaves the rules to `is_valid`.
class Resolver {
 public:
  explicit Resolver(JobDraft draft = {});

  Job with(const Edits& edits) const { return fill(edits, nullptr); }
  Job unedited(Notes& notes) const { return fill({}, &notes); }

 private:
  Job fill(const Edits& edits, Notes* heard) const;

  JobDraft draft_;
  Job stated_;
  std::vector<const JobKey*> stated_keys_;
  Hardware hardware_;
};

/// A draft that resolves to `job`. It states the keys that `draft` does, those in `held`, and any other whose default
/// would differ. The rest follow their defaults when it is edited.
JobDraft draft_of_job(const Job& job, const JobDraft& draft, const std::vector<std::string>& held);

/// That draft as a job file. It can be saved anywhere: the path of a cluster file is absolute.
Value job_file_of(const JobDraft& draft, const Job& job);

}  // namespace stepcast
