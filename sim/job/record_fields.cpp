#include <fmt/core.h>

#include <algorithm>
#include <unordered_set>

#include "sim/job/fields.hpp"
#include "sim/job/text.hpp"
#include "sim/job/tree_builder.hpp"

namespace stepcast::fields {
namespace {

constexpr std::int64_t max_listed_elements = std::int64_t{1} << 48;
constexpr double max_tensor_us = 1e9;
constexpr double max_slowdown = 1e6;
constexpr double max_delay_ms = 1e6;

/// A mapping whose keys must all be `known`.
class Record {
 public:
  Record(const Setting& whole, const std::vector<std::string>& known) : whole_(whole), members_(whole.members()) {
    for (const Setting& member : members_) {
      if (std::ranges::find(known, lower_case(member.name())) == known.end()) member.reject_unknown(known);
    }
  }

  const Setting* find(std::string_view name) const {
    for (const Setting& member : members_) {
      if (lower_case(member.name()) == name && !member.value.is_null()) return &member;
    }
    return nullptr;
  }

  const Setting& need(std::string_view name) const {
    const Setting* found = find(name);
    if (!found) throw InputError(whole_.origin, fmt::format("{}.{} is missing; add it", whole_.key, name));
    return *found;
  }

 private:
  const Setting& whole_;
  std::vector<Setting> members_;
};

ListedTensor read_tensor(const Setting& item) {
  static const std::vector<std::string> known{"name",   "elements",   "weight_decay",
                                              "frozen", "forward_us", "backward_us"};
  const Record record(item, known);
  ListedTensor tensor{.name = record.need("name").text(),
                      .elements = record.need("elements").integer(1, max_listed_elements)};
  if (tensor.name.empty()) record.need("name").reject("a name of at least one character");
  if (const Setting* decay = record.find("weight_decay")) tensor.weight_decay = decay->number(0, 1e6);
  if (const Setting* frozen = record.find("frozen")) tensor.frozen = frozen->flag();
  if (const Setting* time = record.find("forward_us")) tensor.forward_us = time->number(0, max_tensor_us);
  if (const Setting* time = record.find("backward_us")) tensor.backward_us = time->number(0, max_tensor_us);
  return tensor;
}

void read_tensors(Job& job, const Setting& list) {
  if (const auto* items = list.value.get_if<Value::List>(); items && items->size() > max_listed_tensors) {
    throw InputError(list.origin, fmt::format("{} passes the limit of {} tensors; merge the small ones", list.key,
                                              max_listed_tensors));
  }
  std::vector<ListedTensor> tensors;
  std::unordered_set<std::string> names;
  std::int64_t elements = 0;
  for (const Setting& item : list.items()) {
    const ListedTensor& tensor = tensors.emplace_back(read_tensor(item));
    if (!names.insert(tensor.name).second) {
      throw InputError(item.origin,
                       fmt::format("{} repeats the name \"{}\"; give each tensor its own", item.key, tensor.name));
    }
    elements += tensor.elements;
    if (elements > max_listed_elements) list.reject(fmt::format("at most {} elements in all", max_listed_elements));
  }
  if (std::ranges::all_of(tensors, &ListedTensor::frozen)) list.reject("a list with a tensor that is not frozen");
  job.model.tensors = std::move(tensors);
}

Value write_tensor(const ListedTensor& tensor) {
  Value item = Value::Object{{"name", tensor.name}, {"elements", tensor.elements}};
  if (tensor.weight_decay) item["weight_decay"] = *tensor.weight_decay;
  if (tensor.frozen) item["frozen"] = true;
  if (tensor.forward_us > 0) item["forward_us"] = tensor.forward_us;
  if (tensor.backward_us > 0) item["backward_us"] = tensor.backward_us;
  return item;
}

template <class Item, class Write>
Value write_list(const std::vector<Item>& items, Write write) {
  if (items.empty()) return {};
  Value::List list;
  list.reserve(items.size());
  for (const Item& item : items) list.emplace_back(write(item));
  return list;
}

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

std::string list_schema(std::string_view required, std::string_view properties) {
  return fmt::format(R"({{"type": "array", "items": {{"type": "object", "additionalProperties": false,
                          "required": [{}], "properties": {{{}}}}}}})",
                     required, properties);
}

}  // namespace

Field tensors() {
  return {read_tensors, [](const Job& job) { return write_list(job.model.tensors, write_tensor); },
          list_schema(R"("name", "elements")",
                      R"("name": {"type": "string"}, "elements": {"type": "integer", "minimum": 1},
                         "weight_decay": {"type": "number", "minimum": 0}, "frozen": {"type": "boolean"},
                         "forward_us": {"type": "number", "minimum": 0},
                         "backward_us": {"type": "number", "minimum": 0})"),
          resetter(at<&Job::model, &Model::tensors>)};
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
