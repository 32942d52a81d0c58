#include "executor/library/weight_types.hpp"

#include <fmt/core.h>

#include "sim/base/document.hpp"
#include "sim/job/descriptor.hpp"
#include "sim/job/options.hpp"

namespace stepcast::executor {
namespace {

/// The draft's optimizer and precision as a job would hold them, before any default that depends on other keys.
Job stated_job(const JobDraft& draft) {
  Job job;
  const auto read = [&](const Setting* setting) {
    if (setting != nullptr) job_key_of(*setting).field.read(job, *setting);
  };
  for (const char* key : {"optimizer.kind", "training.precision", "training.fp8_params"}) read(draft.find(key));
  for (const JobKey& key : job.optimizer.kind->keys) read(draft.find("optimizer." + key.name));
  return job;
}

}  // namespace

DType stated_weight_type(const JobDraft& draft) { return stated_job(draft).training.model_type(); }

void fit_to_weight_type(JobDraft& draft, DType type) {
  const Job stated = stated_job(draft);
  const bool is_other_type = stated.training.model_type() != type;
  if (!is_other_type && type != DType::fp32) return;
  const std::string reason = fmt::format("the parameters need {} weights", name_of(type));
  const auto require = [&](const std::string& key, const Value& value) {
    if (const Setting* setting = draft.find(key); setting != nullptr && get_option(stated_job(draft), key) != value) {
      draft.notes.warnings.push_back(
          fmt::format("{} is {}, not {}, since {}", key, plain_text(value), plain_text(setting->value), reason));
    }
    draft.assume(key, value, {"the parameters"}, reason);
  };

  if (is_other_type) {
    require("training.precision", name_of(type));
    require("training.fp8_params", false);
  }
  if (const auto for_weights = stated.optimizer.kind->for_weights) {
    for (const Member& needed : for_weights(stated.optimizer, type)) require(needed.key, needed.value);
  }
}

}  // namespace stepcast::executor
