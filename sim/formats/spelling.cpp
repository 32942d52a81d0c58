#include "sim/formats/spelling.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "sim/base/document.hpp"
#include "sim/base/text.hpp"
#include "sim/formats/launch_settings.hpp"
#include "sim/job/keys.hpp"
#include "sim/job/options.hpp"

namespace stepcast::spelling {

Value stated_option(const Job& job, std::string_view key) {
  const Value value = get_option(job, key);
  return only_if(value != Value(0) && !(key == "parallel.vpp" && value == Value(1)), value);
}

bool splits_with_embedding_and_loss(const Job& job) {
  return job.model.layers % (job.parallel.pp * job.parallel.vpp) != 0;
}

void spell_recompute(const Job& job, const std::array<const char*, 3>& names, Spellings& out) {
  constexpr std::string_view with = "training.recompute*";
  const Recompute recompute = job.training.recompute;
  out.push_back({"training.recompute", names[0],
                 only_if(recompute != Recompute::none, get_option(job, "training.recompute")), with});
  for (const auto& [key, name] :
       {std::pair{"training.recompute_method", names[1]}, {"training.recompute_layers", names[2]}}) {
    out.push_back({key, name, only_if(recompute == Recompute::full, get_option(job, key)), with});
  }
}

void restate(Spellings& spellings, std::string_view names, std::string_view with, const Value& unstated) {
  for (Spelling& spelling : spellings) {
    if (!is_listed(spelling.name, names)) continue;
    spelling.restated_with = with;
    spelling.unstated = unstated;
  }
}

std::string_view RuleList::given(std::string_view names) const {
  for (const auto& [name, stated] : file_.settings) {
    const Value& value = stated.value;
    const bool off = value == Value(false) || value == Value(0) || (value.is_null() && !name.starts_with("--"));
    if (!off && is_listed(name, names)) return name;
  }
  return {};
}

std::string RuleList::word(std::string_view name) const {
  const auto found = file_.settings.find(name);
  return found == file_.settings.end() || found->second.value.is_null() ? ""
                                                                        : lower_case(plain_text(found->second.value));
}

std::int64_t RuleList::count(std::string_view name, std::int64_t otherwise) const {
  const std::int64_t number = parse_integer(word(name)).value_or(0);
  return number > 0 && number <= std::int64_t{1} << 32 ? number : otherwise;
}

void RuleList::require(std::string reason, Test allows) {
  if (allows(own_)) rules_.restrictions.push_back({std::move(reason), std::move(allows)});
}

void RuleList::needs(std::string_view names, std::string_view what, Test allows) {
  const std::string_view name = given(names);
  if (!name.empty()) require(fmt::format("{} needs {}", name, what), std::move(allows));
}

void RuleList::fixes(std::string_view names, std::string_view keys) {
  const std::string_view name = given(names);
  if (!name.empty()) keep(fmt::format("{} depends on its present value", name), keys);
}

void RuleList::keep(std::string reason, std::string_view keys) {
  std::vector<std::pair<const Field*, Value>> kept;
  for (const JobKey& key : job_keys()) {
    if (is_listed(key.name, keys) && key.applies_to(own_)) kept.emplace_back(&key.field, key.field.write(own_));
  }
  require(std::move(reason), [kept](const Job& job) {
    return std::ranges::all_of(kept, [&](const auto& entry) { return entry.first->write(job) == entry.second; });
  });
}

void RuleList::add_core_rules(std::string_view vocabulary) {
  require("two stages can be interleaved only if their sends overlap",
          [](const Job& job) { return job.parallel.vpp == 1 || job.parallel.pp > 2 || job.parallel.p2p_overlap; });
  require("context parallelism needs fused attention",
          [](const Job& job) { return job.parallel.cp == 1 || job.training.flash_attention; });
  require("experts with biases cannot be split by tensor parallelism",
          [](const Job& job) { return job.model.experts == 0 || !job.model.bias || job.parallel.tp == 1; });
  require("the layers that are recomputed together must divide a chunk's", [](const Job& job) {
    const Training& training = job.training;
    if (training.recompute != Recompute::full || training.recompute_method != RecomputeMethod::uniform) return true;
    const int chunks = job.parallel.pp * job.parallel.vpp;
    return training.recompute_layers == 1 || job.model.layers % (chunks * training.recompute_layers) == 0;
  });
  needs(vocabulary, "a parallel.tp that divides it",
        [size = count(vocabulary)](const Job& job) { return size % job.parallel.tp == 0; });
}

FrameworkRules RuleList::take(std::function<void(const Job&, Edits&)> follow_layout) && {
  rules_.follow_layout = std::move(follow_layout);
  return std::move(rules_);
}

}  // namespace stepcast::spelling
