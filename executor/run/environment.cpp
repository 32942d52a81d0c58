#include "executor/run/environment.hpp"

#include <fmt/core.h>

#include <cstdlib>

#include "sim/base/document.hpp"
#include "sim/job/keys.hpp"

namespace stepcast::executor {
namespace {

/// Empty where the setting asks for the default.
std::string exported_text(const JobKey& key, const Setting& setting) {
  Job job;
  if (!setting.value.is_null()) key.field.read(job, setting);
  const Value value = key.field.write(job);
  return value.is_null() ? "" : plain_text(value);
}

}  // namespace

void apply_environment(JobDraft& draft) {
  for (const JobKey& key : job_keys()) {
    if (key.section() != "env") continue;
    const std::string name(key.short_name());
    const char* found = std::getenv(name.c_str());
    const std::string present = found != nullptr ? found : "";
    const auto stated = draft.entries.find(key.name);
    if (stated == draft.entries.end()) {
      if (!present.empty()) draft.set(key.name, present, {"the environment"});
      continue;
    }
    const std::string wanted = exported_text(key, stated->second.setting);
    if (wanted == present) continue;
    if (!present.empty()) {
      draft.notes.warnings.push_back(fmt::format("{} is {}, as the job says, and not the environment's {}", name,
                                                 wanted.empty() ? "unset" : wanted, present));
    }
    wanted.empty() ? ::unsetenv(name.c_str()) : ::setenv(name.c_str(), wanted.c_str(), 1);
  }
  // Otherwise two GPUs may each start another communicator's kernel first, and wait for each other.
  ::setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 0);
}

}  // namespace stepcast::executor
