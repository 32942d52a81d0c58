#include "cli/common/print.hpp"

#include <algorithm>
#include <cstdio>

#include "sim/base/document.hpp"
#include "sim/base/text.hpp"

namespace stepcast::cli {
namespace {

/// In characters, so that accents do not shift a column.
std::size_t width_of(std::string_view text) {
  return std::ranges::count_if(text, [](unsigned char byte) { return (byte & 0xc0) != 0x80; });
}

struct Column {
  std::size_t width = 0;
  bool numeric = true;
};

std::string format_row(const Table::Row& row, const std::vector<Column>& columns, int indent) {
  std::string line(indent, ' ');
  for (std::size_t index = 0; index < row.size(); ++index) {
    const std::string padding(columns[index].width - width_of(row[index]), ' ');
    line += columns[index].numeric ? padding + row[index] : row[index] + padding;
    line += "  ";
  }
  line.erase(line.find_last_not_of(' ') + 1);
  return line + '\n';
}

}  // namespace

void print_line(std::string_view text) { std::puts(printable(text).c_str()); }

void print_json(const Value& value) { std::puts(to_json(value, 2).c_str()); }

void print_warnings(const Notes& notes) {
  std::fflush(stdout);
  for (const std::string& warning : notes.warnings) std::fprintf(stderr, "warning: %s\n", printable(warning).c_str());
}

void print_assumptions(const Notes& notes) {
  if (notes.assumptions.empty()) return;
  print_line("\nAssumed (change with --set KEY=VALUE)");
  for (const std::string& assumption : notes.assumptions) print_line("  " + assumption);
}

void Table::add(Row row) {
  for (std::string& cell : row) {
    cell = printable(cell);
    std::ranges::replace(cell, '\n', '?');
  }
  rows_.push_back(std::move(row));
}

std::string Table::text(int indent) const {
  std::vector<Column> columns(headings_.size());
  for (std::size_t index = 0; index < headings_.size(); ++index) columns[index].width = width_of(headings_[index]);
  for (const Row& row : rows_) {
    columns.resize(std::max(columns.size(), row.size()));
    for (std::size_t index = 0; index < row.size(); ++index) {
      columns[index].width = std::max(columns[index].width, width_of(row[index]));
      columns[index].numeric &= row[index].empty() || row[index].find_first_of("0123456789+-") == 0;
    }
  }
  std::string lines = headings_.empty() ? "" : format_row(headings_, columns, indent);
  for (const Row& row : rows_) lines += format_row(row, columns, indent);
  return lines;
}

void Table::print(int indent) const { std::fputs(printable(text(indent)).c_str(), stdout); }

void give_json(const Arguments& arguments, const Value& json) {
  arguments.listener != nullptr ? arguments.listener->take_json(json) : print_json(json);
}

void give_warnings(const Arguments& arguments, const Notes& notes) {
  arguments.listener != nullptr ? arguments.listener->take_warnings(notes) : print_warnings(notes);
}

}  // namespace stepcast::cli
