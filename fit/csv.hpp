#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "sim/base/errors.hpp"

namespace stepcast::fit {

/// One line of a table. A missing column or a cell of the wrong kind is an InputError.
struct CsvRow {
  Origin origin;
  std::map<std::string, std::string> cells;

  const std::string& text(const std::string& column) const;
  double number(const std::string& column) const;
  int integer(const std::string& column) const;
};

/// A table with a header line, parted by commas, semicolons or tabs. Columns are named in lower case. A title above it
/// and lines that start with # are passed over.
std::vector<CsvRow> read_csv(const std::filesystem::path& path);

}  // namespace stepcast::fit
