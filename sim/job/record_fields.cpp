#include <fmt/core.h>

#include <algorithm>
#include <unordered_set>

#include "sim/base/text.hpp"
#include "sim/job/fields.hpp"
#include "sim/job/record.hpp"

namespace stepcast::fields {
namespace {

constexpr double max_slowdown = 1e6;
constexpr double max_delay_ms = 1e6;

void read_stragglers(Job& job, const Setting& list) {
  job.cluster.stragglers.clear();
  std::unordered_set<int> ranks;
  for (const Setting& item : list.items()) {
    const Record record(item, {"rank", "slowdown", "delay_ms"});
    const auto rank = static_cast<int>(record.need("rank").integer(0, max_ranks - 1));
    if (!ranks.insert(rank).second) record.need("rank").reject("a rank that is not yet in the list");
    Straggler& straggler = job.cluster.stragglers.emplace_back(Straggler{rank});
    const Setting* delay = record.find("delay_ms");
    if (delay) straggler.delay_ms = delay->number(0, max_delay_ms);
    if (!delay || record.find("slowdown")) straggler.slowdown = record.need("slowdown").number(1, max_slowdown);
  }
}

void read_slow_links(Job& job, const Setting& list) {
  job.cluster.slow_links.clear();
  for (const Setting& item : list.items()) {
    const Record record(item, {"node", "link", "slowdown"});
    job.cluster.slow_links.push_back({static_cast<int>(record.need("node").integer(0, max_ranks - 1)),
                                      record.need("link").text(), record.need("slowdown").number(1, max_slowdown)});
  }
}

/// A mapping, or the list [start, increment, samples] that NeMo and Megatron-LM take.
void read_rampup(Job& job, const Setting& setting) {
  const std::vector<std::string> names{"start", "increment", "samples"};
  std::vector<Setting> parts;
  if (setting.value.get_if<Value::Object>()) {
    const Record record(setting, names);
    for (const std::string& name : names) parts.push_back(record.need(name));
  } else if (setting.value.get_if<Value::List>()) {
    parts = setting.items();
  }
  if (parts.size() != names.size()) setting.reject("three numbers: {start, increment, samples}");
  job.batch.rampup = RampUp{parts[0].integer(1, max_global_batch), parts[1].integer(1, max_global_batch),
                            parts[2].integer(0, std::int64_t{1} << 53)};
}

}  // namespace

Record::Record(const Setting& whole, const std::vector<std::string>& known) : whole_(whole), members_(whole.members()) {
  for (const Setting& member : members_) {
    if (std::ranges::find(known, lower_case(member.name())) == known.end()) member.reject_unknown(known);
  }
}

const Setting* Record::find(std::string_view name) const {
  for (const Setting& member : members_) {
    if (lower_case(member.name()) == name && !member.value.is_null()) return &member;
  }
  return nullptr;
}

const Setting& Record::need(std::string_view name) const {
  const Setting* found = find(name);
  if (!found) throw InputError(whole_.origin, fmt::format("{}.{} is missing; add it", whole_.key, name));
  return *found;
}

std::string list_schema(std::string_view required, std::string_view properties) {
  return fmt::format(R"({{"type": "array", "items": {{"type": "object", "additionalProperties": false,
                          "required": [{}], "properties": {{{}}}}}}})",
                     required, properties);
}

Field stragglers() {
  const auto write = [](const Job& job) {
    return write_list(job.cluster.stragglers, [](const Straggler& straggler) {
      Value::Object members{{"rank", straggler.rank}, {"slowdown", straggler.slowdown}};
      if (straggler.delay_ms > 0) members.push_back({"delay_ms", straggler.delay_ms});
      return members;
    });
  };
  return {read_stragglers, write,
          list_schema(R"("rank")",
                      R"("rank": {"type": "integer", "minimum": 0}, "slowdown": {"type": "number", "minimum": 1},
                         "delay_ms": {"type": "number", "minimum": 0})"),
          resetter(at<&Job::cluster, &ClusterChoice::stragglers>)};
}

Field slow_links() {
  const auto write = [](const Job& job) {
    return write_list(job.cluster.slow_links, [](const SlowLink& slow) {
      return Value::Object{{"node", slow.node}, {"link", slow.link}, {"slowdown", slow.slowdown}};
    });
  };
  return {read_slow_links, write,
          list_schema(R"("node", "link", "slowdown")",
                      R"("node": {"type": "integer", "minimum": 0}, "link": {"type": "string"},
                         "slowdown": {"type": "number", "minimum": 1})"),
          resetter(at<&Job::cluster, &ClusterChoice::slow_links>)};
}

Field rampup() {
  const auto write = [](const Job& job) -> Value {
    const auto& ramp = job.batch.rampup;
    if (!ramp) return {};
    return Value::Object{{"start", ramp->start}, {"increment", ramp->increment}, {"samples", ramp->samples}};
  };
  return {read_rampup, write,
          R"({"type": ["object", "array"], "required": ["start", "increment", "samples"], "minItems": 3,
              "maxItems": 3, "items": {"type": "integer"}, "additionalProperties": {"type": "integer"}})",
          resetter(at<&Job::batch, &Batch::rampup>)};
}

}  // namespace stepcast::fields
