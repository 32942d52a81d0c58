#include "sim/base/document.hpp"

#include <boost/algorithm/string/replace.hpp>

#include "sim/base/decoding.hpp"
#include "sim/base/errors.hpp"
#include "sim/base/json.hpp"
#include "sim/base/text.hpp"

namespace stepcast {

namespace {

/// Python writes these bare, so published configs of Mamba hold them. There each ends its line, as no string can.
std::string with_quoted_infinities(std::string text) {
  for (const std::string word : {"Infinity", "-Infinity", "NaN"}) {
    if (!contains(text, word)) continue;
    for (const char* end : {"\n", ",\n"}) boost::replace_all(text, " " + word + end, " \"" + word + '"' + end);
  }
  return text;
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
  return parse_job_json(with_quoted_infinities(clean), source);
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
