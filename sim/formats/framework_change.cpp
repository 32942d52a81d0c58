#include "sim/formats/framework_change.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "sim/base/document.hpp"
#include "sim/base/quoting.hpp"
#include "sim/base/text.hpp"
#include "sim/formats/launch_settings.hpp"
#include "sim/formats/spelling.hpp"
#include "sim/job/keys.hpp"
#include "sim/job/options.hpp"

namespace stepcast {
namespace {

using spelling::Spelling;
using spelling::Spellings;

std::string python_text(const Value& value) {
  if (const auto* flag = value.get_if<bool>()) return *flag ? "True" : "False";
  if (value == Value("fp32")) return "torch.float32";
  if (value == Value("fp16")) return "torch.float16";
  if (value == Value("bf16")) return "torch.bfloat16";
  return value.is_null() ? "None" : to_json(value);
}

/// Apex takes two process groups where a job has a size.
void spell_process_groups(const Job& job, Spellings& out) {
  const auto size = static_cast<int>(get_option(job, "optimizer.distributed_size").number());
  const bool whole = size == 0 || size == job.replica_count();
  const std::string shards = fmt::format("torch.distributed.new_subgroups({})[0]", size);
  const std::string copies =
      fmt::format("torch.distributed.new_subgroups_by_enumeration([list(range(i, {0}, {1})) for i in range({1})])[0]",
                  job.cluster.gpus, size);
  out.push_back({"optimizer.distributed_size", "distributed_process_group", whole ? "None" : shards});
  out.push_back({"optimizer.distributed_size", "redundant_process_group", whole ? "None" : copies});
}

Spellings constructor_spellings(const Job& job) {
  Spellings out;
  const std::string_view kind = job.optimizer.name();
  if (kind == "ddp")
    return {{"optimizer.bucket_cap_mb", "bucket_cap_mb", plain_text(get_option(job, "optimizer.bucket_cap_mb"))}};
  if (kind != "lamb" && kind != "adam" && kind != "adam-2022") return out;
  for (const JobKey& key : job_keys()) {
    if (key.section() != "optimizer" || !key.applies_to(job) || is_listed(key.short_name(), "kind distributed_size"))
      continue;
    out.push_back({key.name, std::string(key.short_name()), python_text(key.field.write(job))});
  }
  // Under model parallelism the groups depend on the user's own rank layout.
  if (kind != "lamb" && job.replica_count() == job.cluster.gpus) spell_process_groups(job, out);
  return out;
}

bool offers(Framework framework, std::string_view kind) {
  const bool common = kind == "megatron" || kind == "ddp" || kind == "fsdp";
  return framework == Framework::nemo ? common || kind == "nemo-adam" : framework == Framework::megatron_lm && common;
}

/// Where the user makes a change.
struct Home {
  Framework framework = Framework::none;
  const LaunchFile* file = nullptr;  ///< Null where the job was not read from that framework's launch file.

  const LaunchFile& launch() const {
    static const LaunchFile empty;
    return file ? *file : empty;
  }
};

Home home_of(const JobDraft& draft, const Job& job) {
  const std::string_view kind = job.optimizer.name();
  if (offers(draft.framework, kind)) return {draft.framework, &draft.launch};
  if (const auto release = job.training.release) {
    const Framework named = is_nemo(*release) ? Framework::nemo : Framework::megatron_lm;
    if (offers(named, kind)) return {named};
  }
  return {kind == "nemo-adam" ? Framework::nemo : kind == "megatron" ? Framework::megatron_lm : Framework::none};
}

Spellings spellings_of(const Home& home, const Job& job) {
  if (home.framework == Framework::none) return constructor_spellings(job);
  return home.framework == Framework::nemo ? spelling::nemo_spellings(job)
                                           : spelling::megatron_spellings(job, home.launch());
}

bool says(const LaunchFile::Stated& stated, const Spelling& wanted) {
  if (stated.computed) return false;
  if (wanted.name.starts_with("--") && wanted.value == Value(true)) return true;
  const Value& in_force = stated.value.is_null() ? wanted.unstated : stated.value;
  return in_force.is_null() == wanted.value.is_null() &&
         lower_case(plain_text(in_force)) == lower_case(plain_text(wanted.value));
}

bool needs_edit(const Home& home, const Spelling& wanted, const Value& before,
                const std::vector<OptionChange>& changes) {
  const auto any_change = [&](std::string_view keys) {
    return std::ranges::any_of(changes, [&](const OptionChange& change) { return is_listed(change.key, keys); });
  };
  const auto& settings = home.launch().settings;
  const auto stated = settings.find(lower_case(wanted.name));
  const bool moves = wanted.value != before;
  const bool restated = any_change(wanted.restated_with);
  if (stated == settings.end()) {
    if (wanted.value.is_null()) return moves && (home.file == nullptr || home.framework == Framework::nemo);
    return moves || (restated && wanted.value != wanted.unstated);
  }
  // An interpolation may follow another setting of its kind.
  const bool may_follow =
      stated->second.computed && any_change(wanted.job_key.starts_with("optimizer.") ? "optimizer.* parallel.* batch.*"
                                                                                     : "parallel.* batch.* training.*");
  return (moves || restated || may_follow) && !says(stated->second, wanted);
}

std::string target_of(Framework framework, std::string_view kind) {
  if (framework != Framework::none) return framework == Framework::nemo ? "NeMo overrides" : "Megatron-LM flags";
  if (kind == "ddp") return "DistributedDataParallel arguments";
  return kind == "lamb" ? "DistributedFusedLAMB arguments" : "DistributedFusedAdam arguments";
}

void add_edit(const Home& home, const Spelling& wanted, FrameworkChange& change) {
  const Framework framework = home.framework;
  const std::string value = plain_text(wanted.value);
  if (framework == Framework::none) {
    change.add.push_back(wanted.name + "=" + value);
  } else if (framework == Framework::nemo) {
    change.add.push_back("++" + home.launch().prefix + wanted.name + "=" + shell_word(value));
  } else if (wanted.value.is_null()) {
    change.remove.push_back(wanted.name);
  } else {
    change.add.push_back(wanted.value == Value(true) ? wanted.name : wanted.name + " " + shell_word(value));
  }
}

}  // namespace

FrameworkChange framework_change(const JobDraft& draft, const Job& before, const Job& after) {
  const Home home = home_of(draft, after);
  FrameworkChange change{.target = target_of(home.framework, after.optimizer.name())};
  const std::vector<OptionChange> options = changed_options(before, after);
  const Spellings old = spellings_of(home, before);
  const Spellings wanted = spellings_of(home, after);
  for (const Spelling& setting : wanted) {
    const auto earlier = std::ranges::find(old, setting.name, &Spelling::name);
    if (!setting.name.empty() && needs_edit(home, setting, earlier == old.end() ? Value() : earlier->value, options)) {
      add_edit(home, setting, change);
    }
  }
  for (const OptionChange& option : options) {
    const JobKey& key = *find_job_key(option.key);
    const auto spelt_in = [&](const Spellings& list) {
      return std::ranges::count(list, key.name, &Spelling::job_key) > 0;
    };
    if (key.section() == "env") {
      change.exports.push_back(option.to.is_null()
                                   ? fmt::format("unset {}", key.short_name())
                                   : fmt::format("export {}={}", key.short_name(), shell_word(plain_text(option.to))));
    } else if (!spelt_in(wanted) && !spelt_in(old)) {
      change.others.push_back(key.name + "=" + shell_word(plain_text(option.to)));
    }
  }
  return change;
}

bool framework_reads(const JobDraft& draft, const Job& job, std::string_view key) {
  if (!has_option(job, key)) return false;
  const Home home = home_of(draft, job);
  if (key.starts_with("env.") || home.file == nullptr) return true;
  return std::ranges::count(spellings_of(home, job), key, &Spelling::job_key) > 0;
}

FrameworkRules framework_rules(const JobDraft& draft, const Job& own) {
  const Home home = home_of(draft, own);
  if (home.framework == Framework::none) return {};
  return home.framework == Framework::nemo ? spelling::nemo_rules(own, home.launch(), home.file != nullptr)
                                           : spelling::megatron_rules(own, home.launch());
}

std::vector<std::string> lines_of(const FrameworkChange& change) {
  std::vector<std::string> lines;
  const auto add = [&](const std::string& heading, const std::vector<std::string>& entries,
                       std::string_view separator) {
    if (entries.empty()) return;
    lines.push_back(heading + ":");
    const std::string text = join(entries, separator);
    for (const std::string_view line : split(text, '\n')) lines.push_back(fmt::format("  {}", line));
  };
  add(change.target, change.add, change.target.ends_with("arguments") ? ",\n" : " ");
  add("Flags to remove", change.remove, " ");
  add("Environment", change.exports, "\n");
  add("Job keys", change.others, "\n");
  return lines;
}

}  // namespace stepcast
