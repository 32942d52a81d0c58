#include "sim/base/tree_builder.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "sim/base/document.hpp"
#include "sim/base/errors.hpp"
#include "sim/base/files.hpp"
#include "sim/base/text.hpp"

namespace stepcast {
namespace {

constexpr std::size_t max_top_level_keys = 10'000;
constexpr std::size_t most_searched_keys = 16;
/// The format allows a header 100 MB, and an entry takes more than 7 bytes for each of its values.
constexpr std::int64_t max_tensor_file_nodes = 14'000'000;

}  // namespace

void TreeBuilder::open(Value container, int line) {
  if (expects_key()) throw InputError({source_, line}, "a key must be plain text, not a list or a mapping");
  count(container, static_cast<int>(levels_.size()), line);
  container.line = line;
  const auto* siblings = levels_.empty() ? nullptr : levels_.back().container.get_if<Value::Object>();
  const bool lists_tensors = limits_ == Limits::of_a_job && container.get_if<Value::List>() && siblings &&
                             lower_case(siblings->back().key) == "tensors";
  levels_.push_back({.container = std::move(container), .lists_tensors = lists_tensors});
}

const Value& TreeBuilder::close() {
  Value container = std::move(levels_.back().container);
  levels_.pop_back();
  return attach(std::move(container));
}

void TreeBuilder::key(std::string name, int line) {
  Level& level = levels_.back();
  auto& members = *level.container.get_if<Value::Object>();
  if (limits_ == Limits::of_a_job && levels_.size() == 1 && members.size() == max_top_level_keys) {
    throw InputError({source_}, "has more than the limit of 10,000 keys at its top level; check the path");
  }
  if (members.size() == most_searched_keys) {
    for (const Member& member : members) level.keys.insert(member.key);
  }
  if (level.keys.empty() ? std::ranges::count(members, name, &Member::key) > 0 : !level.keys.insert(name).second) {
    throw InputError({source_, line}, fmt::format("the key \"{}\" is given twice; remove one", name));
  }
  members.push_back({std::move(name), {}});
  level.has_key = true;
}

void TreeBuilder::add(Value value, int line) {
  if (expects_key()) throw InputError({source_, line}, "a key is missing before this value");
  count(value, static_cast<int>(levels_.size()), line);
  value.line = line;
  attach(std::move(value));
}

bool TreeBuilder::expects_key() const {
  return !levels_.empty() && levels_.back().container.get_if<Value::Object>() && !levels_.back().has_key;
}

void TreeBuilder::count(const Value& value, int depth, int line) {
  if (const auto* text = value.get_if<std::string>()) text_bytes_ += std::ssize(*text);
  const std::int64_t max_nodes = limits_ == Limits::of_a_tensor_file ? max_tensor_file_nodes : max_document_nodes;
  if (depth >= max_document_depth) {
    throw InputError({source_, line}, fmt::format("nested deeper than the limit of {} levels", max_document_depth));
  }
  if (++nodes_ > max_nodes) {
    throw InputError({source_, line}, fmt::format("expands past the limit of {} values", max_nodes));
  }
  if (limits_ != Limits::of_a_tensor_file && text_bytes_ > 2 * max_text_file_bytes) {
    throw InputError({source_, line},
                     fmt::format("expands past the limit of {} MiB of text", 2 * max_text_file_bytes >> 20));
  }
  if (const auto* items = value.get_if<Value::List>()) {
    for (const Value& item : *items) count(item, depth + 1, line);
  } else if (const auto* members = value.get_if<Value::Object>()) {
    for (const Member& member : *members) {
      text_bytes_ += std::ssize(member.key);
      count(member.value, depth + 1, line);
    }
  }
}

const Value& TreeBuilder::attach(Value value) {
  if (levels_.empty()) return root_ = std::move(value);
  Level& level = levels_.back();
  level.has_key = false;
  auto* items = level.container.get_if<Value::List>();
  if (!items) return level.container.get_if<Value::Object>()->back().value = std::move(value);
  if (level.lists_tensors && items->size() == max_listed_tensors) {
    throw InputError(
        {source_, level.container.line},
        fmt::format("model.tensors passes the limit of {} tensors; merge the small ones", max_listed_tensors));
  }
  return items->emplace_back(std::move(value));
}

}  // namespace stepcast
