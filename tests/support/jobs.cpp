#include "tests/support/jobs.hpp"

#include "sim/base/document.hpp"
#include "sim/job/resolve.hpp"

namespace stepcast::testing {

JobDraft draft_from(std::string_view json_or_yaml) {
  return draft_of_job_file(parse_document(json_or_yaml, "job.yaml"), "job.yaml");
}

Job job_from(std::string_view json_or_yaml) {
  Notes notes;
  return resolve(draft_from(json_or_yaml), notes, {.model = false, .topology = false, .gpus = false});
}

}  // namespace stepcast::testing
