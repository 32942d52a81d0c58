#include "sim/base/quoting.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <initializer_list>
#include <utility>

#include "sim/base/text.hpp"

namespace stepcast {
namespace {

std::string replaced(std::string_view text, std::initializer_list<std::pair<char, std::string_view>> spellings) {
  std::string result;
  for (const char letter : text) {
    const auto* found = std::ranges::find(spellings, letter, &std::pair<char, std::string_view>::first);
    result += found == spellings.end() ? std::string_view(&letter, 1) : found->second;
  }
  return result;
}

bool is_plain_in_shell(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) ||
         std::string_view("_,./:+-").find(letter) != std::string_view::npos;
}

}  // namespace

std::string shell_word(std::string_view text) {
  if (!text.empty() && std::ranges::all_of(text, is_plain_in_shell)) return std::string(text);
  if (printable(text) == text && text.find('\n') == std::string_view::npos) {
    return "'" + replaced(text, {{'\'', "'\\''"}}) + "'";
  }
  std::string word = "$'";
  for (const char letter : text) {
    word += is_plain_in_shell(letter) ? std::string(1, letter)
                                      : fmt::format("\\x{:02x}", static_cast<unsigned char>(letter));
  }
  return word + "'";
}

std::string csv_cell(std::string_view text) {
  std::string cell = printable(text);
  if (trim(cell).substr(0, 1).find_first_of("=+-@") == 0 && !parse_number(cell)) cell.insert(0, 1, '\'');
  // Where the comma is the decimal mark, spreadsheets split at semicolons.
  return cell.find_first_of(",;\"\n") == std::string::npos ? cell : '"' + replaced(cell, {{'"', "\"\""}}) + '"';
}

std::string markup_text(std::string_view text) {
  return replaced(printable(text), {{'&', "&amp;"}, {'<', "&lt;"}, {'>', "&gt;"}, {'"', "&quot;"}, {'\'', "&#39;"}});
}

std::string dot_string(std::string_view text) {
  return '"' + replaced(printable(text), {{'"', "\\\""}, {'\\', "\\\\"}, {'&', "&amp;"}, {'\n', "\\n"}}) + '"';
}

}  // namespace stepcast
