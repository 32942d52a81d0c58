#include <fmt/core.h>

#include <algorithm>

#include "sim/base/document.hpp"
#include "sim/base/quoting.hpp"
#include "sim/base/text.hpp"
#include "sim/formats/nemo/hydra_config.hpp"
#include "sim/formats/nemo/nemo.hpp"
#include "sim/job/keys.hpp"

namespace stepcast::formats {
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

/// A training configuration, also as the launcher or a checkpoint stores it.
bool is_nemo_config(const Value& document) {
  if (has_any(&document, "cluster parallel batch optimizer") && !is_whole_config(document.find("training")))
    return false;
  return is_whole_config(&document) || is_whole_config(document.find("training")) ||
         is_model_section(document.find("cfg")) || (is_model_section(&document) && !document.find("model_type"));
}

void add_file(HydraConfig& config, const Value& document, const Origin& origin) {
  if (is_whole_config(document.find("training"))) {
    config.add({"", document, origin});
    config.remove("training");
    config.add({"", *document.find("training"), origin});
  } else if (is_whole_config(&document)) {
    config.add({"", document, origin});
  } else {
    config.add({"model", is_model_section(document.find("cfg")) ? *document.find("cfg") : document, origin});
  }
}

/// Takes `path=value`, `+path=value`, `++path=value` or `~path`. False where it is none of this configuration's.
bool take_override(HydraConfig& config, std::string_view assignment, const std::string& source) {
  const std::size_t marks = std::min(assignment.find_first_not_of("+~"), assignment.size());
  std::string_view rest = assignment.substr(marks);
  if (is_listed(rest, "training.model.* training.trainer.* training.run.* training.exp_manager.*")) {
    rest.remove_prefix(rest.find('.') + 1);
  }
  if (assignment.starts_with('~')) {
    config.remove(std::string(rest.substr(0, rest.find('='))));
    return true;
  }
  const Setting setting = parse_assignment(rest);
  if (setting.key == "optimizer.kind") {
    // The file's other keys then mean what they would to that optimizer.
    if (setting.value == Value("nemo-adam")) config.add({"model.optim.name", "distributed_fused_adam", setting.origin});
    if (setting.value == Value("megatron")) config.add({"model.optim.name", "mcore_distributed_optim", setting.origin});
  }
  if (marks == 0 && (find_job_key(setting.key) || is_job_section(setting.key))) return false;
  // Hydra wants a + before a key that the file lacks. Those of the table need none, since they are no misspellings.
  if (marks > 0 || std::ranges::count(nemo::table().both_ways, setting.key, &Row::name) > 0 ||
      config.mentions(setting.key)) {
    config.add(setting);
    return true;
  }
  if (!is_listed(setting.key, "model.optim.* model.data.* trainer.* *_size")) return false;
  const auto nearest = nearest_word(setting.key, config.paths());
  throw InputError(setting.origin, fmt::format("{} has no key {}; {}to add it, write +{}", source, setting.key,
                                               nearest ? "did you mean " + *nearest + "? Or, " : "", rest));
}

/// All files and overrides have to be in place before an interpolation is resolved.
JobDraft read_config(std::span<const InputFile> files, Overrides& overrides, const FileLedger&) {
  HydraConfig config;
  bool for_launcher = false;  // It holds the configuration under `training`, and ignores the rest.
  for (const auto& [path, text, document] : files) {
    add_file(config, document, {path, 1});
    for_launcher |= is_whole_config(document.find("training")) || contains(to_json(document), "${training.");
  }
  const std::set<std::string> others = overrides.taken;
  for (const std::string& word : overrides.words) {
    if (!others.contains(word) && take_override(config, word, files[0].path)) overrides.taken.insert(word);
  }
  LaunchSettings settings(files[0].path);
  for (LaunchSettings::Entry& entry : config.resolved()) settings.add(std::move(entry));
  JobDraft draft = nemo::draft_of_settings(std::move(settings));
  if (for_launcher) draft.launch.prefix = "training.";
  return draft;
}

void write_override(const Spelling& wanted, const LaunchFile& file, FrameworkChange& change) {
  change.add.push_back("++" + file.prefix + wanted.name + "=" + shell_word(plain_text(wanted.value)));
}

}  // namespace

Format nemo_format() {
  return {.name = "nemo",
          .takes_document = is_nemo_config,
          .gathers = true,
          .read = read_config,
          .kinds = "nemo-adam megatron ddp fsdp",
          .table = &nemo::table(),
          .target = [](const Job&) -> std::string_view { return "NeMo overrides"; },
          .write = write_override,
          .writes_null = true,
          .rules = nemo::rules_of};
}

}  // namespace stepcast::formats
