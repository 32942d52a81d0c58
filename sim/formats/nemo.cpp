#include "sim/formats/nemo.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "sim/base/document.hpp"
#include "sim/base/text.hpp"
#include "sim/formats/nemo_job.hpp"
#include "sim/formats/nemo_keys.hpp"
#include "sim/job/keys.hpp"

namespace stepcast {
namespace {

bool has_any(const Value* mapping, std::string_view names) {
  const auto* members = mapping ? mapping->get_if<Value::Object>() : nullptr;
  return members &&
         std::ranges::any_of(*members, [&](const Member& member) { return is_listed(lower_case(member.key), names); });
}

bool is_model_section(const Value* mapping) {
  return has_any(mapping,
                 "optim micro_batch_size global_batch_size encoder_seq_length mcore_gpt *_model_parallel_size");
}

bool is_whole_config(const Value* mapping) {
  return has_any(mapping, "trainer exp_manager") || (mapping && is_model_section(mapping->find("model")));
}

/// Hydra wants a + before a key that the file lacks. These need none, since they cannot be misspellings.
bool is_known_path(std::string_view path) {
  return std::ranges::any_of(nemo_keys, [&](const NemoKey& key) { return key.path == path; }) ||
         std::ranges::any_of(nemo_apex_options,
                             [&](const char* name) { return path == fmt::format("model.optim.{}", name); });
}

}  // namespace

bool is_nemo_config(const Value& document) {
  if (has_any(&document, "cluster parallel batch optimizer") && !is_whole_config(document.find("training")))
    return false;
  return is_whole_config(&document) || is_whole_config(document.find("training")) ||
         is_model_section(document.find("cfg")) || (is_model_section(&document) && !document.find("model_type"));
}

void NemoReader::add_file(const Value& document, const std::string& source) {
  if (source_.empty()) source_ = source;
  const Origin origin{source, 1};
  for_launcher_ =
      for_launcher_ || is_whole_config(document.find("training")) || contains(to_json(document), "${training.");
  if (is_whole_config(document.find("training"))) {
    config_.add({"", document, origin});
    config_.remove("training");
    config_.add({"", *document.find("training"), origin});
  } else if (is_whole_config(&document)) {
    config_.add({"", document, origin});
  } else {
    config_.add({"model", is_model_section(document.find("cfg")) ? *document.find("cfg") : document, origin});
  }
}

bool NemoReader::take_override(std::string_view assignment) {
  const std::size_t marks = std::min(assignment.find_first_not_of("+~"), assignment.size());
  std::string_view rest = assignment.substr(marks);
  if (is_listed(rest, "training.model.* training.trainer.* training.run.* training.exp_manager.*")) {
    rest.remove_prefix(rest.find('.') + 1);
  }
  if (assignment.starts_with('~')) {
    config_.remove(std::string(rest.substr(0, rest.find('='))));
    return true;
  }
  const Setting setting = parse_assignment(rest);
  if (setting.key == "optimizer.kind") {
    // The file's other keys then mean what they would to that optimizer.
    if (setting.value == Value("nemo-adam"))
      config_.add({"model.optim.name", "distributed_fused_adam", setting.origin});
    if (setting.value == Value("megatron"))
      config_.add({"model.optim.name", "mcore_distributed_optim", setting.origin});
  }
  if (marks == 0 && (find_job_key(setting.key) || is_job_section(setting.key))) return false;
  if (marks > 0 || is_known_path(setting.key) || config_.mentions(setting.key)) {
    config_.add(setting);
    return true;
  }
  if (!is_listed(setting.key, "model.optim.* model.data.* trainer.* *_size")) return false;
  const auto nearest = nearest_word(setting.key, config_.paths());
  throw InputError(setting.origin, fmt::format("{} has no key {}; {}to add it, write +{}", source_, setting.key,
                                               nearest ? "did you mean " + *nearest + "? Or, " : "", rest));
}

JobDraft NemoReader::draft() const {
  LaunchSettings settings(source_);
  for (LaunchSettings::Entry& entry : config_.resolved()) settings.add(std::move(entry));
  JobDraft draft = draft_of_nemo_settings(std::move(settings));
  if (for_launcher_) draft.launch.prefix = "training.";
  return draft;
}

}  // namespace stepcast
