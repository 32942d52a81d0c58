#include "sim/base/json.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <iterator>
#include <limits>
#include <nlohmann/json.hpp>

#include "sim/base/document.hpp"
#include "sim/base/errors.hpp"
#include "sim/base/text.hpp"
#include "sim/base/tree_builder.hpp"

namespace stepcast {
namespace {

using Json = nlohmann::ordered_json;

/// Walks the text for the library, and tells how far that has read.
struct Cursor {
  using iterator_category = std::input_iterator_tag;
  using value_type = char;
  using difference_type = std::ptrdiff_t;
  using pointer = const char*;
  using reference = char;

  const char* at;
  const char** reached;

  char operator*() const { return *at; }
  Cursor& operator++() {
    *reached = ++at;
    return *this;
  }
  bool operator==(const Cursor&) const = default;
};

/// Receives the library's parsing events.
class JsonEvents {
 public:
  JsonEvents(std::string_view text, const std::string& source, TreeBuilder::Limits limits)
      : text_(text), source_(source), tree_(source, limits) {}

  Value parse() {
    Json::sax_parse(Cursor{text_.begin(), &reached_}, Cursor{text_.end(), &reached_}, this, Json::input_format_t::json,
                    /*strict=*/true, /*ignore_comments=*/true);
    return tree_.take();
  }

  bool null() { return add({}); }
  bool boolean(bool flag) { return add(flag); }
  bool number_integer(std::int64_t integer) { return add(integer); }
  bool number_unsigned(std::uint64_t integer) {
    constexpr std::uint64_t largest = std::numeric_limits<std::int64_t>::max();
    return integer <= largest ? add(integer) : add(static_cast<double>(integer));
  }
  bool number_float(double number, const std::string&) { return add(number); }
  bool string(std::string& text) { return add(std::move(text)); }
  bool binary(Json::binary_t&) { return false; }
  bool start_object(std::size_t) { return open(Value::Object{}); }
  bool start_array(std::size_t) { return open(Value::List{}); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }
  bool key(std::string& name) {
    tree_.key(std::move(name), line());
    return true;
  }
  bool parse_error(std::size_t position, const std::string&, const Json::exception& error) {
    if (position > text_.size()) {
      throw InputError({source_, line()},
                       "the JSON stops before it is complete; the file looks truncated, so copy it again");
    }
    constexpr std::size_t longest_reason = 200;
    std::string_view reason = error.what();
    if (const auto dash = reason.find(" - "); dash != std::string_view::npos) reason.remove_prefix(dash + 3);
    const std::string_view rest = text_.substr(position - 1);
    if (reason.starts_with("unexpected '}'; expected string") || reason.starts_with("unexpected ']'; expected '['")) {
      reason = "a comma stands before this closing bracket";
    } else if (rest.starts_with("NaN") || rest.starts_with("Infinity")) {
      reason = "NaN and Infinity need quotation marks";
    }
    throw InputError({source_, line()},
                     fmt::format("not valid JSON: {}; mend the syntax there", reason.substr(0, longest_reason)));
  }

 private:
  bool add(Value value) {
    tree_.add(std::move(value), line());
    return true;
  }
  bool open(Value container) {
    tree_.open(std::move(container), line());
    return true;
  }
  bool close() {
    tree_.close();
    return true;
  }
  int line() {
    // The lexer reads one character past a number, and that may be the newline.
    for (; reached_ - counted_ > 1; ++counted_) line_ += *counted_ == '\n';
    return line_;
  }

  std::string_view text_;
  std::string source_;
  TreeBuilder tree_;
  const char* reached_ = text_.begin();
  const char* counted_ = text_.begin();
  int line_ = 1;
};

Json to_library(const Value& value) {
  if (const auto* flag = value.get_if<bool>()) return *flag;
  if (const auto* integer = value.get_if<std::int64_t>()) return *integer;
  if (const auto* number = value.get_if<double>()) return *number;
  if (const auto* text = value.get_if<std::string>()) return *text;
  if (const auto* items = value.get_if<Value::List>()) {
    Json list = Json::array();
    for (const Value& item : *items) list.push_back(to_library(item));
    return list;
  }
  if (const auto* members = value.get_if<Value::Object>()) {
    // Appending skips the library's search for an equal key, which is quadratic over a large object.
    Json::object_t object;
    object.reserve(members->size());
    for (const Member& member : *members) object.push_back({member.key, to_library(member.value)});
    return object;
  }
  return nullptr;
}

}  // namespace

Value parse_json(std::string_view text, const std::string& source) {
  return JsonEvents(text, source, TreeBuilder::Limits::general).parse();
}

Value parse_job_json(std::string_view text, const std::string& source) {
  return JsonEvents(text, source, TreeBuilder::Limits::of_a_job).parse();
}

Value parse_tensor_file_json(std::string_view text, const std::string& source) {
  return JsonEvents(text, source, TreeBuilder::Limits::of_a_tensor_file).parse();
}

std::string to_json(const Value& value, int indent) {
  const Json json = to_library(value);
  const auto dump = [&](bool ascii) { return json.dump(indent, ' ', ascii, Json::error_handler_t::replace); };
  // JSON allows some control characters as they are, and a terminal would obey them.
  std::string text = dump(false);
  const bool plain = std::ranges::all_of(text, [](unsigned char byte) { return byte < 0x7f; });
  return plain || printable(text) == text ? text : dump(true);
}

}  // namespace stepcast
