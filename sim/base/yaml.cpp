#include <fmt/core.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <map>
#include <sstream>

#include "sim/base/document.hpp"
#include "sim/base/errors.hpp"
#include "sim/base/tree_builder.hpp"

namespace stepcast {
namespace {

/// The library reads about this much in a second.
constexpr std::size_t max_yaml_bytes = 2 << 20;

class YamlEvents : public YAML::EventHandler {
 public:
  explicit YamlEvents(const std::string& source) : source_(source), tree_(source) {}

  void OnDocumentStart(const YAML::Mark&) override {}
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override { add({}, mark, anchor); }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) throw InputError({source_, mark.line + 1}, "this alias refers to itself; remove it");
    tree_.add(found->second, mark.line + 1);
  }
  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& text) override {
    if (tree_.expects_key()) return tree_.key(text, mark.line + 1);
    const bool unquoted = tag == "?";
    add(unquoted ? parse_scalar(text) : Value(text), mark, anchor);
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string&, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value) override {
    open(Value::List{}, mark, anchor);
  }
  void OnMapStart(const YAML::Mark& mark, const std::string&, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value) override {
    open(Value::Object{}, mark, anchor);
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

  Value take() { return tree_.take(); }

 private:
  void add(Value value, const YAML::Mark& mark, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) anchors_[anchor] = value;
    tree_.add(std::move(value), mark.line + 1);
  }
  void open(Value container, const YAML::Mark& mark, YAML::anchor_t anchor) {
    tree_.open(std::move(container), mark.line + 1);
    open_anchors_.push_back(anchor);
  }
  void close() {
    const Value& container = tree_.close();
    if (open_anchors_.back() != YAML::NullAnchor) {
      tree_.count_copy(container);
      anchors_[open_anchors_.back()] = container;
    }
    open_anchors_.pop_back();
  }

  std::string source_;
  TreeBuilder tree_;
  std::map<YAML::anchor_t, Value> anchors_;
  std::vector<YAML::anchor_t> open_anchors_;
};

/// Replaces each `<<` member by the members of the mappings that it names. A mapping's own keys win.
void apply_merge_keys(Value& value) {
  if (auto* items = value.get_if<Value::List>()) {
    for (Value& item : *items) apply_merge_keys(item);
  }
  auto* members = value.get_if<Value::Object>();
  if (!members) return;
  for (Member& member : *members) apply_merge_keys(member.value);
  const Value* merged = value.find("<<");
  if (!merged) return;
  const Value::List sources = merged->get_if<Value::List>() ? *merged->get_if<Value::List>() : Value::List{*merged};
  std::erase_if(*members, [](const Member& member) { return member.key == "<<"; });
  std::unordered_set<std::string> keys;
  for (const Member& member : *members) keys.insert(member.key);
  for (const Value& source : sources) {
    if (!source.get_if<Value::Object>()) continue;
    for (const Member& member : *source.get_if<Value::Object>()) {
      if (keys.insert(member.key).second) members->push_back(member);
    }
  }
}

}  // namespace

Value parse_yaml(std::string_view text, const std::string& source) {
  if (text.size() > max_yaml_bytes) {
    throw InputError(
        {source}, fmt::format("is larger than the limit of {} MiB for YAML; write it as JSON", max_yaml_bytes >> 20));
  }
  std::istringstream stream{std::string(text)};
  Value document;
  try {
    YAML::Parser parser(stream);
    YamlEvents first(source);
    parser.HandleNextDocument(first);
    document = first.take();
    YamlEvents second(source);
    parser.HandleNextDocument(second);
    if (const Value extra = second.take(); !extra.is_null()) {
      throw InputError({source, extra.line}, "a second YAML document starts here; put it in a file of its own");
    }
  } catch (const YAML::Exception& error) {
    throw InputError({source, error.mark.line + 1},
                     fmt::format("not valid YAML: {}; mend the syntax there, indenting with spaces", error.msg));
  }
  apply_merge_keys(document);
  return document;
}

}  // namespace stepcast
