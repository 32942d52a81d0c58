#include "sim/base/value.hpp"

#include <algorithm>
#include <stdexcept>

#include "sim/base/text.hpp"

namespace stepcast {

Value::Value() = default;
Value::Value(bool flag) : content_(flag) {}
Value::Value(std::int64_t integer) : content_(integer) {}
Value::Value(double number) : content_(number) {}
Value::Value(std::string text) : content_(std::move(text)) {}
Value::Value(std::string_view text) : content_(std::string(text)) {}
Value::Value(const char* text) : content_(std::string(text)) {}
Value::Value(List items) : content_(std::move(items)) {}
Value::Value(Object members) : content_(std::move(members)) {}
Value::Value(const std::vector<std::string>& texts) : content_(List(texts.begin(), texts.end())) {}
Value::Value(const Value& other) = default;
Value::Value(Value&& other) noexcept = default;
Value& Value::operator=(const Value& other) = default;
Value& Value::operator=(Value&& other) noexcept = default;
Value::~Value() = default;

const Value* Value::find(std::string_view key) const {
  const auto* members = get_if<Object>();
  if (!members) return nullptr;
  const auto found = std::ranges::find(*members, key, &Member::key);
  return found == members->end() ? nullptr : &found->value;
}

const Value& Value::at(std::string_view path) const {
  const Value* node = this;
  for (const std::string_view step : split(path, '.')) {
    const auto* items = node->get_if<List>();
    node = items ? &items->at(std::stoul(std::string(step))) : node->find(step);
    if (!node) throw std::out_of_range("no value at " + std::string(path));
  }
  return *node;
}

Value& Value::operator[](std::string_view key) {
  if (!get_if<Object>()) content_ = Object{};
  auto& members = std::get<Object>(content_);
  const auto found = std::ranges::find(members, key, &Member::key);
  if (found != members.end()) return found->value;
  members.push_back({std::string(key), {}});
  return members.back().value;
}

double Value::number() const {
  const auto* integer = get_if<std::int64_t>();
  return integer ? static_cast<double>(*integer) : std::get<double>(content_);
}

bool Value::operator==(const Value& other) const {
  const bool mixed_numbers =
      (get_if<double>() && other.get_if<std::int64_t>()) || (get_if<std::int64_t>() && other.get_if<double>());
  return mixed_numbers ? number() == other.number() : content_ == other.content_;
}

}  // namespace stepcast
