#include "sim/job/keys.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <unordered_map>

#include "sim/base/text.hpp"
#include "sim/job/fields.hpp"

namespace stepcast {
namespace {

struct KeyTable {
  std::vector<JobKey> keys;
  std::unordered_map<std::string, std::size_t> by_lower_case_name;
  std::vector<std::string> sections;

  KeyTable() {
    fields::add_model_keys(keys);
    fields::add_run_keys(keys);
    fields::add_optimizer_keys(keys);
    fields::add_environment_keys(keys);
    for (const JobKey& key : keys) {
      by_lower_case_name.emplace(lower_case(key.name), &key - keys.data());
      if (sections.empty() || sections.back() != key.section()) sections.emplace_back(key.section());
    }
  }
};

const KeyTable& table() {
  static const KeyTable instance;
  return instance;
}

std::string advice_for_unknown(const Setting& setting) {
  const std::string section = lower_case(split(setting.key, '.').front());
  std::vector<std::string> neighbours;
  std::vector<std::string> everything = table().sections;
  for (const JobKey& key : job_keys()) {
    // The right name in the wrong section.
    if (lower_case(key.short_name()) == lower_case(setting.name())) return fmt::format("did you mean {}?", key.name);
    if (key.section() == section) neighbours.emplace_back(key.short_name());
    everything.push_back(key.name);
  }
  if (neighbours.empty()) {
    const auto nearest = nearest_word(setting.key, everything);
    return nearest ? fmt::format("did you mean {}?", *nearest)
                   : "remove it, or put it under one of " + join(table().sections, ", ");
  }
  const auto nearest = nearest_word(setting.name(), neighbours);
  return nearest ? fmt::format("did you mean {}.{}?", section, *nearest)
                 : "remove it, or use one of " + join(neighbours, ", ");
}

}  // namespace

std::span<const JobKey> job_keys() { return table().keys; }

const JobKey* find_job_key(std::string_view name) {
  const auto found = table().by_lower_case_name.find(lower_case(name));
  return found == table().by_lower_case_name.end() ? nullptr : &table().keys[found->second];
}

bool is_job_section(std::string_view name) {
  return std::ranges::find(table().sections, lower_case(name)) != table().sections.end();
}

const JobKey& job_key_of(const Setting& setting) {
  if (const JobKey* key = find_job_key(setting.key)) return *key;
  throw InputError(setting.origin, fmt::format("unknown key {}; {}", setting.key, advice_for_unknown(setting)));
}

}  // namespace stepcast
