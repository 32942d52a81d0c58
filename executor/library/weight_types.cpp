#include "executor/library/weight_types.hpp"

#include <fmt/core.h>

#include "sim/base/document.hpp"
#include "sim/job/options.hpp"

namespace stepcast::executor {
namespace {

/// The draft's own value of a key, as the job would hold it, or the job's plain default.
Value stated(const JobDraft& draft, std::string_view key) {
  Job job;
  if (const Setting* setting = draft.find(key)) set_option(job, key, setting->value);
  return get_option(job, key);
}

}  // namespace

DType stated_weight_type(const JobDraft& draft) {
  Job job;
  set_option(job, "training.precision", stated(draft, "training.precision"));
  return job.training.model_type();
}

void fit_to_weight_type(JobDraft& draft, DType type) {
  const bool is_other_type = stated_weight_type(draft) != type;
  if (!is_other_type && type != DType::fp32) return;
  const std::string reason = fmt::format("the parameters need {} weights", name_of(type));
  const auto is = [&](std::string_view key, const Value& value) { return stated(draft, key) == value; };
  const auto require = [&](const std::string& key, const Value& value) {
    if (const Setting* setting = draft.find(key); setting != nullptr && !is(key, value)) {
      draft.notes.warnings.push_back(
          fmt::format("{} is {}, not {}, since {}", key, plain_text(value), plain_text(setting->value), reason));
    }
    draft.assume(key, value, {"the parameters"}, reason);
  };

  const std::string name(name_of(type));
  if (is_other_type) {
    require("training.precision", name);
    require("training.fp8_params", false);
    require("optimizer.fp8_param_gather", false);
  }
  // The Adam of 2022 has one type for all its traffic, and no bf16.
  const bool has_one_type = is("optimizer.kind", "adam-2022");
  if (has_one_type) require("optimizer.grad_sync_dtype", "fp32");
  require("optimizer.param_sync_dtype", has_one_type ? "fp32" : name);
  if (type != DType::bf16 && is("optimizer.store_param_remainders", true)) {
    require("optimizer.store_param_remainders", false);
    require("optimizer.store_params", true);
  }
  if (type != DType::fp32) return;
  require("optimizer.e5m2_allgather", false);
  require("optimizer.with_scaled_states", false);
  if (!is("optimizer.dtype", "fp32")) require("optimizer.store_params", false);
}

}  // namespace stepcast::executor
