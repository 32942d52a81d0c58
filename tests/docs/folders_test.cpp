#include <doctest/doctest.h>

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "sim/base/files.hpp"
#include "sim/base/text.hpp"
#include "tests/support/paths.hpp"

namespace stepcast::testing {
namespace {

namespace fs = std::filesystem;

/// By folder, those that it may include.
using Arrows = std::map<std::string, std::set<std::string>>;

std::string top_of(const std::string& path) { return path.substr(0, path.find('/')); }

/// The page's table of folders. A name in its last column is a folder beside the row's, or all below one at the top.
Arrows arrows_in(std::string_view page) {
  Arrows names;
  page.remove_prefix(page.find("| Folder |"));
  for (const std::string_view line : split(page.substr(0, page.find("\n\n")), '\n')) {
    const auto cells = split(line, '|');
    const auto quoted = split(cells.at(1), '`');
    for (std::size_t index = 1; index < quoted.size(); index += 2) {
      for (const std::string_view name : split(cells.at(3), ',')) names[std::string(quoted[index])].emplace(trim(name));
    }
  }
  Arrows arrows;
  for (const auto& [folder, named] : names) {
    std::set<std::string>& targets = arrows[folder];
    for (const auto& other : names) {
      const bool beside = top_of(other.first) == top_of(folder);
      if (named.contains(beside ? other.first.substr(other.first.find('/') + 1) : top_of(other.first)))
        targets.insert(other.first);
    }
  }
  for (const auto& [via, onward] : arrows) {
    for (auto& [folder, targets] : arrows) {
      if (folder != via && targets.contains(via)) targets.insert(onward.begin(), onward.end());
    }
  }
  return arrows;
}

/// Empty where the table has none.
std::string folder_of(fs::path file, const Arrows& arrows) {
  while (!file.empty() && !arrows.contains(file.string())) file = file.parent_path();
  return file.string();
}

std::vector<std::string> forbidden_includes(const std::string& file, std::string_view text, const Arrows& arrows) {
  const std::string own = folder_of(file, arrows);
  std::vector<std::string> forbidden;
  for (const std::string_view line : split(text, '\n')) {
    if (!line.starts_with("#include \"")) continue;
    const std::string_view header = split(line, '"').at(1);
    const std::string other = folder_of(header, arrows);
    if (!other.empty() && other != own && !arrows.at(own).contains(other)) forbidden.emplace_back(header);
  }
  return forbidden;
}

TEST_CASE("a table of folders shows its cycles and the includes that it forbids") {
  const Arrows arrows = arrows_in(R"(| Folder | Holds | May include |
| `a/low` | | nothing |
| `a/high` | | low |
| `b` | | a |
| `c` | | b, d |
| `d` | | c |)");
  CHECK(arrows.at("c").contains("c"));
  CHECK_FALSE(arrows.at("b").contains("b"));
  const std::string text = "#include \"a/low/x.hpp\"\n#include \"a/high/x.hpp\"\n";
  CHECK(forbidden_includes("a/low/deep/y.cpp", text, arrows) == std::vector<std::string>{"a/high/x.hpp"});
  CHECK(forbidden_includes("d/y.cpp", text, arrows).empty());
}

TEST_CASE("every include follows the table of folders, which has no cycle") {
  const Arrows arrows = arrows_in(read_text_file(source_folder() / "docs/architecture.md"));
  std::set<std::string> tops;
  for (const auto& row : arrows) {
    CHECK_MESSAGE(!row.second.contains(row.first), row.first, " lies on a cycle");
    CHECK_MESSAGE(fs::is_directory(source_folder() / row.first), row.first, " does not exist");
    tops.insert(top_of(row.first));
  }
  REQUIRE(tops.contains("sim"));
  for (const std::string& top : tops) {
    for (const auto& entry : fs::recursive_directory_iterator(source_folder() / top)) {
      const fs::path& path = entry.path();
      if (!std::set<fs::path>{".cpp", ".hpp", ".cu"}.contains(path.extension())) continue;
      const std::string file = path.lexically_relative(source_folder());
      REQUIRE_MESSAGE(!folder_of(file, arrows).empty(), "the table lacks the folder of ", file);
      const std::vector<std::string> forbidden = forbidden_includes(file, read_text_file(path), arrows);
      CHECK_MESSAGE(forbidden.empty(), file, " may not include ", join(forbidden, ", "));
    }
  }
}

}  // namespace
}  // namespace stepcast::testing
