#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/command.hpp"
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

/// Takes what a command would print under --json, for a program that calls it.
class Listener {
 public:
  virtual ~Listener() = default;

  virtual void take_json(const Value& json) = 0;
  virtual void take_warnings(const Notes& notes) = 0;
  /// Called from any thread. What it throws ends the command.
  virtual void take_progress(const std::string& label, std::int64_t done, std::int64_t total) = 0;
};

// To the command's listener, or else printed.

void give_json(const Arguments& arguments, const Value& json);
void give_warnings(const Arguments& arguments, const Notes& notes);

// In a command's JSON, what is not known is null.

template <class Number>
Value or_null(std::optional<Number> number) {
  return number ? Value(*number) : Value();
}

inline Value positive_or_null(std::int64_t count) { return count > 0 ? Value(count) : Value(); }
inline Value finite_or_null(double number) { return std::isfinite(number) ? Value(number) : Value(); }

}  // namespace stepcast::cli
