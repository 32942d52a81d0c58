#include "sim/base/document.hpp"

#include "sim/base/decoding.hpp"
#include "sim/base/errors.hpp"
#include "sim/base/json.hpp"
#include "sim/base/text.hpp"

namespace stepcast {

namespace {

/// JSON as people and Python write it: without commas before a closing bracket, and with NaN and Infinity as text.
std::string mended_json(std::string_view text) {
  std::string mended;
  bool in_string = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const std::string_view rest = text.substr(at);
    if (in_string || rest[0] == '"') {
      in_string ^= rest[0] == '"';
      mended += rest.substr(0, rest[0] == '\\' ? 2 : 1);
      at += rest[0] == '\\';
    } else if (rest.starts_with("NaN") || rest.starts_with("Infinity") || rest.starts_with("-Infinity")) {
      const std::string_view word = rest.substr(0, rest.find_first_of("Ny", 1) + 1);
      mended += '"' + std::string(word) + '"';
      at += word.size() - 1;
    } else {
      const std::size_t next = rest[0] == ',' ? rest.find_first_not_of(" \t\n", 1) : std::string_view::npos;
      mended += next < rest.size() && (rest[next] == '}' || rest[next] == ']') ? ' ' : rest[0];
    }
  }
  return mended;
}

/// YAML forbids indenting with tabs. Where nothing else indents, they can only mean one thing.
std::string without_tab_indents(std::string_view text) {
  std::string spaced(text);
  if (text.find("\n ") != std::string_view::npos) return spaced;
  bool in_indent = true;
  for (char& letter : spaced) {
    in_indent = letter == '\n' || (in_indent && letter == '\t');
    if (in_indent && letter == '\t') letter = ' ';
  }
  return spaced;
}

}  // namespace

Value parse_document(std::string_view text, const std::string& source) {
  const std::string clean = without_paste_marks(text);
  const std::string_view content = trim(clean);
  if (content.empty()) throw InputError({source}, "the file is empty");
  if (content.find_first_of("{[/") != 0) return parse_yaml(without_tab_indents(clean), source);
  // YAML's flow style starts like JSON, but does not quote its keys.
  const std::string_view inside = trim(content.substr(1));
  if (content[0] == '{' && !inside.empty() && inside.find_first_of("\"/") != 0) return parse_yaml(clean, source);
  try {
    return parse_job_json(clean, source);
  } catch (const JsonSyntaxError&) {
    const std::string mended = mended_json(clean);
    if (mended == clean) throw;
    return parse_job_json(mended, source);
  }
}

Value parse_scalar(std::string_view text) {
  const std::string word = lower_case(text);
  if (word.empty() || word == "null" || word == "~") return {};
  if (word == "true" || word == "false") return word == "true";
  std::string digits = word;
  if (word[0] >= '0' && word[0] <= '9') std::erase(digits, '_');
  if (const auto integer = parse_integer(digits)) return *integer;
  if (const auto number = parse_number(digits)) return *number;
  return text;
}

std::string plain_text(const Value& value) {
  return value.get_if<std::string>() ? *value.get_if<std::string>() : to_json(value);
}

}  // namespace stepcast
