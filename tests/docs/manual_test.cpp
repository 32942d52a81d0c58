#include "tests/docs/manual.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <cctype>

#include "sim/base/files.hpp"
#include "sim/base/text.hpp"

namespace stepcast::testing {
namespace {

TEST_CASE("commands are found in blocks, after prompts and in backticks, and nowhere else") {
  Lines page = lines_of(R"(`stepcast tune` and `stepcast run --ranks` are names; `stepcast plan a.yaml` is a command.

    $ build/stepcast simulate a.yaml
    stepcast printed this

      and this

    $ ls
```sh
mpirun -n 2 stepcast run a.yaml   # a comment
```
```cmake
find_package( stepcast REQUIRED)
```)");
  const std::vector<ShownCommand> commands = commands_in(page);
  REQUIRE(commands.size() == 3);
  CHECK(commands[0].text == "stepcast plan a.yaml");
  CHECK(commands[1].text == "build/stepcast simulate a.yaml");
  CHECK(commands[1].output == Lines{"stepcast printed this", "", "  and this"});
  CHECK(commands[2].text == "mpirun -n 2 stepcast run a.yaml");

  replace_output(page, commands[1], {"new"});
  CHECK(Lines(page.begin() + 3, page.begin() + 6) == Lines{"    new", "", "    $ ls"});
}

TEST_CASE("a right quote is its own excerpt, and a stale one gets the new figures") {
  const Lines printed{"step 2 ms", "", "row 1", "row 2", "row 3", "", "Advice:", "  cap=8", "", "end"};
  const Lines right{"step 2 ms", "...", "row 2", "row 3", "  ...", "end"};
  CHECK(excerpt(right, printed) == right);
  CHECK(excerpt({"step 3 ms", "...", "Advice:", "  other=1", "..."}, printed) ==
        Lines{"step 2 ms", "...", "Advice:", "  cap=8", "..."});
  CHECK(excerpt({"step 2 ms", "row 1", "..."}, printed) == Lines{"step 2 ms", "", "row 1", "..."});
  CHECK(excerpt({"step 2 ms"}, printed) == printed);
  CHECK(excerpt({"...", "gone"}, printed) == printed);
}

bool has_heading(const std::filesystem::path& page, std::string_view anchor) {
  return std::ranges::any_of(lines_of(read_text_file(page)), [&](const std::string& line) {
    if (!line.starts_with('#')) return false;
    std::string name = lower_case(line.substr(line.find(' ') + 1));
    std::ranges::replace(name, ' ', '-');
    std::erase_if(name,
                  [](unsigned char letter) { return std::isalnum(letter) == 0 && letter != '-' && letter != '_'; });
    return name == anchor;
  });
}

TEST_CASE("each link within the manual leads to a file and a heading") {
  for (const std::filesystem::path& page : manual_pages()) {
    const std::string text = read_text_file(page);
    for (std::size_t at = text.find("]("); at != std::string::npos; at = text.find("](", at + 1)) {
      const std::string link = text.substr(at + 2, text.find(')', at) - at - 2);
      if (link.starts_with("http")) continue;
      INFO(page.filename().string(), ": ", link);
      const std::vector<std::string_view> parts = split(link, '#');
      const std::filesystem::path target = parts[0].empty() ? page : page.parent_path() / parts[0];
      REQUIRE(std::filesystem::exists(target));
      if (parts.size() > 1) CHECK(has_heading(target, parts[1]));
    }
  }
}

}  // namespace
}  // namespace stepcast::testing
