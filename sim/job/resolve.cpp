#include "sim/job/resolve.hpp"

#include <fmt/core.h>

#include "sim/base/document.hpp"
#include "sim/base/text.hpp"
#include "sim/job/defaults.hpp"
#include "sim/job/keys.hpp"
#include "sim/job/options.hpp"
#include "sim/job/validity.hpp"

namespace stepcast {
namespace {

/// The stated keys alone. Those that mean nothing for this job are checked, then left out.
Job read_stated(const JobDraft& draft, Notes& notes) {
  Job job{.keys = draft.keys};
  job.model.runs = draft.runs;
  // The kind says where its other keys go.
  if (const Setting* kind = draft.find("optimizer.kind")) draft.keys->key_of(*kind).field.read(job, *kind);
  for (const auto& [name, entry] : draft.entries) {
    const JobKey& key = draft.keys->key_of(entry.setting);
    if (!entry.setting.value.is_null()) key.field.read(job, entry.setting);
  }
  for (const JobKey& key : draft.keys->all()) {
    const auto found = draft.entries.find(key.name);
    if (found == draft.entries.end()) continue;
    const auto& [setting, assumption, why_unknown] = found->second;
    if (!key.applies_to(job)) {
      key.field.reset(job);
    } else if (!assumption.empty()) {
      notes.assumptions.push_back(fmt::format("{} is {}: {}", key.name, plain_text(setting.value), assumption));
    }
  }
  return job;
}

void require_known(const JobDraft& draft) {
  for (const auto& [key, entry] : draft.entries) {
    if (entry.why_unknown.empty()) continue;
    throw InputError(entry.setting.origin, fmt::format("{}; or give --set {}=VALUE", entry.why_unknown, key));
  }
}

void require_whole_model(const JobDraft& draft, bool needed) {
  if (draft.find("model.tensors") && !draft.find("model.layers")) return;
  const Setting* any = nullptr;
  std::vector<std::string> missing;
  for (const char* key : {"model.layers", "model.hidden", "model.heads", "model.vocab"}) {
    if (draft.find(key)) {
      any = draft.find(key);
    } else {
      missing.emplace_back(key);
    }
  }
  if (any && !missing.empty()) {
    throw InputError(Origin{any->origin.source},
                     fmt::format("the model lacks {}; add each to the file, or give --set {}=N", join(missing, ", "),
                                 missing.front()));
  }
  if (!any && needed) {
    throw InputError(
        "the job has no model; give a Hugging Face config.json, a NeMo file, a Megatron-LM script or a job file with "
        "a model section");
  }
}

void require_cluster(const Job& job, Needs needs) {
  if (needs.topology && job.cluster.topology.empty()) {
    throw InputError(
        "cluster.topology is missing; add --cluster NAME or --cluster FILE (`stepcast topology` lists the presets)");
  }
  if (needs.gpus && job.cluster.gpus == 0) throw InputError("cluster.gpus is missing; add --gpus N");
}

void require_own_release(const Job& job, const JobDraft& draft) {
  const Setting* release = draft.find("training.release");
  const bool nemo = draft.framework == Framework::nemo;
  if (!release || draft.framework == Framework::none || is_nemo(job.training.release.value()) == nemo) return;
  release->reject(nemo ? "nemo-2.5 or nemo-2.3 for a NeMo file"
                       : "megatron-lm-0.21 or megatron-lm-0.13 for a Megatron-LM script");
}

Job fill(const JobDraft& draft, Notes& notes) {
  Job job = read_stated(draft, notes);
  fill_defaults(job, draft, notes);
  warn_of_unread_keys(job, draft, notes);
  settle_idle_settings(job, draft, notes);
  return job;
}

}  // namespace

Job resolve(const JobDraft& draft, Notes& notes, Needs needs) {
  require_known(draft);
  require_whole_model(draft, needs.model);
  notes.assumptions.insert(notes.assumptions.end(), draft.notes.assumptions.begin(), draft.notes.assumptions.end());
  notes.warnings.insert(notes.warnings.end(), draft.notes.warnings.begin(), draft.notes.warnings.end());
  Job job = fill(draft, notes);
  require_own_release(job, draft);
  require_cluster(job, needs);
  require_valid(job, draft);
  return job;
}

Value job_file_of(const JobDraft& draft, const Job& job) {
  JobDraft kept{.keys = draft.keys};
  const auto keep = [&](const JobKey& key) { kept.set(key.name, key.field.write(job), {}); };
  for (const JobKey& key : draft.keys->all()) {
    if (key.applies_to(job) && draft.find(key.name)) keep(key);
  }
  // So that the file keeps its meaning when the default moves on.
  if (job.training.release) keep(*draft.keys->find("training.release"));
  // Stating one key can move another's default, so repeat until nothing new has to be stated.
  for (std::size_t count = 0; count != kept.entries.size() + 1;) {
    count = kept.entries.size() + 1;
    Notes unused;
    for (const OptionChange& change : changed_options(fill(kept, unused), job)) keep(*draft.keys->find(change.key));
  }
  Value document = Value::Object{{"version", job_format_version}};
  for (const JobKey& key : draft.keys->all()) {
    if (const Setting* setting = kept.find(key.name)) document[key.section()][key.short_name()] = setting->value;
  }
  return document;
}

}  // namespace stepcast
