#include "fit/csv.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <boost/tokenizer.hpp>
#include <limits>

#include "sim/base/decoding.hpp"
#include "sim/base/files.hpp"
#include "sim/base/setting.hpp"
#include "sim/base/text.hpp"

namespace stepcast::fit {
namespace {

constexpr std::size_t max_table_bytes = 4 << 20;
constexpr std::size_t longest_heading = 100;

using Cells = std::vector<std::string>;

struct Line {
  int number = 0;
  Cells cells;
};

/// The one that most lines hold. A decimal comma is never in the header, so it loses.
char separator_of(const std::vector<std::string_view>& lines) {
  return std::ranges::max(std::array{'\t', ';', ','}, {}, [&](char separator) {
    return std::ranges::count_if(lines, [=](std::string_view line) { return line.find(separator) < line.size(); });
  });
}

/// Without comments, and without lines whose cells are all empty.
std::vector<Line> lines_of(std::string_view text) {
  const std::vector<std::string_view> texts = split(text, '\n');
  using Syntax = boost::escaped_list_separator<char>;
  const Syntax syntax("", {separator_of(texts)}, "\"");
  std::vector<Line> lines;
  for (int number = 0; const std::string_view content : texts) {
    Line line{++number};
    if (trim(content).starts_with('#')) continue;
    for (const std::string& cell : boost::tokenizer<Syntax, const char*>(content, syntax)) {
      line.cells.emplace_back(trim(cell));
    }
    if (!std::ranges::all_of(line.cells, &std::string::empty)) lines.push_back(std::move(line));
  }
  return lines;
}

/// The first line with the usual number of cells, most of them filled. What stands above it is a title.
std::vector<Line>::const_iterator header_among(const std::vector<Line>& lines) {
  std::map<std::size_t, std::size_t> cells_by_width;
  for (const Line& line : lines) cells_by_width[line.cells.size()] += line.cells.size();
  const auto usual = std::ranges::max_element(cells_by_width, {}, [](const auto& entry) { return entry.second; });
  return std::ranges::find_if(lines, [&](const Line& line) {
    return line.cells.size() == usual->first && 2 * std::ranges::count(line.cells, "") < std::ssize(line.cells);
  });
}

}  // namespace

const std::string& CsvRow::text(const std::string& column) const {
  const auto cell = cells.find(column);
  if (cell == cells.end()) throw InputError(origin, fmt::format("there is no column '{}'", column));
  return cell->second;
}

double CsvRow::number(const std::string& column) const {
  const auto value = parse_number(text(column));
  if (!value)
    throw InputError(origin, fmt::format("{} must be a number such as 1234.5, not '{}'", column, text(column)));
  return *value;
}

int CsvRow::integer(const std::string& column) const {
  using Limits = std::numeric_limits<int>;
  return static_cast<int>(Setting{column, text(column), origin}.integer(Limits::min(), Limits::max()));
}

std::vector<CsvRow> read_csv(const std::filesystem::path& path) {
  const std::string source = path.string();
  const std::string text = without_paste_marks(read_text_file(path));
  if (text.size() > max_table_bytes) {
    throw InputError({source}, fmt::format("is larger than the limit of {} MiB for a table", max_table_bytes >> 20));
  }
  const std::vector<Line> lines = lines_of(text);
  const auto header = header_among(lines);
  if (lines.end() - header < 2) throw InputError({source}, "the table has no rows");
  std::vector<CsvRow> rows;
  for (auto line = header + 1; line != lines.end(); ++line) {
    CsvRow& row = rows.emplace_back(CsvRow{{source, line->number}});
    if (line->cells.size() != header->cells.size()) {
      throw InputError(row.origin,
                       fmt::format("{} cells where the header has {}", line->cells.size(), header->cells.size()));
    }
    if (lower_case(line->cells.front()) == "total")
      throw InputError(row.origin, "a total is no measurement; remove it");
    for (std::size_t column = 0; column < line->cells.size(); ++column) {
      const std::string heading = lower_case(std::string_view(header->cells[column]).substr(0, longest_heading));
      if (row.cells.emplace(heading, line->cells[column]).second || heading.empty()) continue;
      throw InputError({source, header->number}, fmt::format("the column '{}' is given twice; remove one", heading));
    }
  }
  return rows;
}

}  // namespace stepcast::fit
