#include "sim/formats/host_list.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "sim/base/text.hpp"

namespace stepcast {
namespace {

constexpr std::size_t longest_name = 255;

struct Range {
  std::int64_t first = 0;
  std::int64_t last = 0;
  std::size_t digits = 0;
};

/// Some text, and the numbers in the brackets after it, if any.
struct Piece {
  std::string_view text;
  std::vector<Range> ranges;
};

Range range_of(std::string_view text, const Origin& origin) {
  const std::string_view low = text.substr(0, text.find('-'));
  const auto first = parse_integer(low);
  const auto last = low == text ? first : parse_integer(text.substr(low.size() + 1));
  if (!first || !last || *last < *first) {
    throw InputError(origin, fmt::format("[{}] is no rising range of numbers, such as [001-016]", text));
  }
  return {*first, *last, low.size()};
}

std::vector<Piece> pieces_of(std::string_view pattern, const Origin& origin) {
  std::vector<Piece> pieces;
  std::size_t longest = 0;
  while (!pattern.empty()) {
    Piece& piece = pieces.emplace_back(Piece{pattern.substr(0, pattern.find('['))});
    if (piece.text.find(']') != std::string_view::npos) throw InputError(origin, "a ] has no [ before it");
    pattern.remove_prefix(piece.text.size());
    std::size_t digits = 0;
    if (!pattern.empty()) {
      const std::size_t close = pattern.find(']');
      if (close == std::string_view::npos) throw InputError(origin, "a [ is never closed; the file may be cut short");
      for (const std::string_view text : split(pattern.substr(1, close - 1), ',')) {
        const Range& range = piece.ranges.emplace_back(range_of(text, origin));
        digits = std::max({digits, range.digits, std::to_string(range.last).size()});
      }
      pattern.remove_prefix(close + 1);
    }
    longest += piece.text.size() + digits;
    if (longest > longest_name) {
      throw InputError(origin, fmt::format("a name is longer than {} characters", longest_name));
    }
  }
  return pieces;
}

/// As a real number, which cannot overflow within the length of a name.
double count_names(const std::vector<Piece>& pieces) {
  double names = 1;
  for (const Piece& piece : pieces) {
    double numbers = piece.ranges.empty() ? 1 : 0;
    for (const Range& range : piece.ranges) numbers += static_cast<double>(range.last - range.first) + 1;
    names *= numbers;
  }
  return names;
}

void add_names(const std::string& prefix, std::span<const Piece> pieces, std::vector<std::string>& names) {
  if (pieces.empty()) return names.push_back(prefix);
  const std::string head = prefix + std::string(pieces.front().text);
  if (pieces.front().ranges.empty()) return names.push_back(head);
  for (const Range& range : pieces.front().ranges) {
    for (std::int64_t step = 0; step <= range.last - range.first; ++step) {
      const std::string number = std::to_string(range.first + step);
      const std::size_t zeros = range.digits - std::min(range.digits, number.size());
      add_names(std::string(head).append(zeros, '0').append(number), pieces.subspan(1), names);
    }
  }
}

}  // namespace

std::vector<std::string> expand_host_list(std::string_view list, std::size_t most, const Origin& origin) {
  std::vector<std::string> names;
  bool in_brackets = false;
  std::size_t start = 0;
  for (std::size_t place = 0; place <= list.size(); ++place) {
    if (place < list.size() && (list[place] == '[' || list[place] == ']')) in_brackets = list[place] == '[';
    if (place < list.size() && (list[place] != ',' || in_brackets)) continue;
    const std::vector<Piece> pieces = pieces_of(list.substr(start, place - start), origin);
    start = place + 1;
    if (pieces.empty()) continue;
    if (count_names(pieces) > static_cast<double>(most - names.size())) {
      throw InputError(origin, "the file names too many nodes; keep only the part that the job runs on");
    }
    add_names("", pieces, names);
  }
  return names;
}

}  // namespace stepcast
