#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "sim/base/notes.hpp"
#include "sim/base/value.hpp"

namespace stepcast::cli {

// Each of these replaces the control characters that a user's text may hold.

/// The text and a newline, on standard output.
void print_line(std::string_view text = {});
void print_json(const Value& value);
/// On standard error, with or without --json.
void print_warnings(const Notes& notes);
/// On standard output, under a heading; nothing where there are none.
void print_assumptions(const Notes& notes);

/// Aligned columns. Those whose cells all start with a digit or a sign are aligned to the right.
class Table {
 public:
  using Row = std::vector<std::string>;

  explicit Table(Row headings = {}) : headings_(std::move(headings)) {}

  /// A cell keeps to its line.
  void add(Row row);
  std::string text(int indent = 2) const;
  void print(int indent = 2) const;

 private:
  Row headings_;
  std::vector<Row> rows_;
};

}  // namespace stepcast::cli
