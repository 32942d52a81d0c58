#include "sim/formats/shell/variables.hpp"

#include <algorithm>

#include "sim/base/text.hpp"

namespace stepcast::shell {
namespace {

constexpr char gap_start = '\x01';
constexpr char gap_end = '\x02';

using Words = std::vector<std::string>;

/// Keeps the words that both lists start and end with, so that `args+=(--load x)` in doubt spoils nothing else.
Words merge_words(const Words& first, const Words& second, const std::string& gap) {
  const auto head = std::ranges::mismatch(first, second).in1 - first.begin();
  const auto tail =
      std::mismatch(first.rbegin(), first.rend() - head, second.rbegin(), second.rend() - head).first - first.rbegin();
  Words merged(first.begin(), first.begin() + head);
  for (const Words* words : {&first, &second}) {
    for (auto word = words->begin() + head; word != words->end() - tail; ++word) {
      for (const std::string& piece : words_of(*word)) merged.push_back(piece + gap);
    }
  }
  merged.insert(merged.end(), first.end() - tail, first.end());
  return merged;
}

Variable merge_variable(const Variable& first, const Variable& second, const std::string& gap) {
  if (first == second) return first;
  Variable merged{.exported = first.exported || second.exported};
  if (first.associative || second.associative) {
    merged.items = {gap};
  } else if (first.items.size() > 1 || second.items.size() > 1) {
    merged.items = merge_words(first.items, second.items, gap);
  } else {
    merged.items = {join(merge_words(words_of(join(first.items, "")), words_of(join(second.items, "")), gap), " ")};
  }
  return merged;
}

}  // namespace

std::string make_gap(Gap gap, std::size_t reason) {
  return std::string{gap_start, static_cast<char>(gap)} + std::to_string(reason) + gap_end;
}

bool has_gap(std::string_view text) { return text.find(gap_start) != std::string_view::npos; }

bool has_opaque_gap(std::string_view text) {
  return text.find(std::string{gap_start, static_cast<char>(Gap::opaque)}) != std::string_view::npos;
}

std::string first_gap(std::string_view text) {
  text.remove_prefix(text.find(gap_start));
  return std::string(text.substr(0, text.find(gap_end))) + gap_end;
}

std::size_t reason_of_gap(std::string_view text) {
  const std::string gap = first_gap(text);
  return gap.size() > 3 ? parse_integer(gap.substr(2, gap.size() - 3)).value_or(0) : 0;
}

std::string without_gaps(std::string_view text) {
  std::string known;
  bool inside = false;
  for (const char letter : text) {
    inside |= letter == gap_start;
    if (!inside) known += letter;
    inside &= letter != gap_end;
  }
  return known;
}

std::vector<std::string> words_of(std::string_view text) {
  Words words;
  for (text = trim(text); !text.empty(); text = trim(text.substr(words.back().size()))) {
    words.emplace_back(text.substr(0, text.find_first_of(" \t\r\n")));
  }
  return words;
}

Variables merge_paths(const Variables& first, const Variables& second, const std::string& gap) {
  Variables merged;
  for (const auto& [name, variable] : first) {
    const auto other = second.find(name);
    merged[name] = merge_variable(variable, other == second.end() ? Variable{} : other->second, gap);
  }
  for (const auto& [name, variable] : second) {
    if (!first.contains(name)) merged[name] = merge_variable({}, variable, gap);
  }
  return merged;
}

}  // namespace stepcast::shell
