#pragma once

#include "sim/base/notes.hpp"
#include "sim/job/draft.hpp"
#include "sim/job/job.hpp"

namespace stepcast {

/// Gives the keys that `draft` leaves out the defaults that depend on other keys, and notes those that matter most.
void fill_defaults(Job& job, const JobDraft& draft, Notes& notes);

/// Safe before the rules have been checked; 0 where there are too few GPUs, or none.
std::int64_t unchecked_data_parallel_size(const Job& job);

/// Warns of each stated key that belongs to another kind of optimizer or model.
void warn_of_unread_keys(const Job& job, const JobDraft& draft, Notes& notes);

/// Switches off, with a warning, what the frameworks switch off on their own under this layout.
void settle_parallel(Job& job, std::vector<std::string>& warnings);

/// Warns of each setting that this job's other settings leave without effect.
void warn_of_idle_settings(const Job& job, const JobDraft& draft, Notes& notes);

}  // namespace stepcast
