#include "sim/base/document.hpp"

#include <doctest/doctest.h>

#include <filesystem>

#include "sim/base/files.hpp"
#include "sim/base/setting.hpp"
#include "sim/base/text.hpp"
#include "sim/base/units.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/paths.hpp"

namespace stepcast::testing {
namespace {

std::string error_in(const std::string& text) {
  return input_error_of([&] { parse_document(text, "f"); });
}

TEST_CASE("JSON and YAML give the same tree, with lines") {
  const Value json = parse_document("{\n\"a\": 1, // one\n\"b\": [2.5, true, null, \"7\"]\n}", "f");
  const Value yaml = parse_document("# one\na: 1\nb: [2.5, True, ~, '7']", "f");
  CHECK(json == yaml);
  CHECK(json == parse_document("{a: 1, b: [2.5, true, null, '7']}", "f"));
  CHECK(json == parse_json(to_json(json, 2), "f"));
  CHECK(json.at("a").line == 2);
  CHECK(json.at("b.3").line == 3);
  CHECK(yaml.at("b").line == 3);
}

TEST_CASE("Python's Infinity and tabs are forgiven") {
  CHECK(parse_document("{\"a\": [\n 1,\n -Infinity,\n Infinity\n],\n \"b\": NaN,\n \"c\": \"to Infinity, NaN\"\n}",
                       "f") ==
        parse_json(R"({"a": [1, "-Infinity", "Infinity"], "b": "NaN", "c": "to Infinity, NaN"})", "f"));
  CHECK(parse_document("a:\n\tb:\n\t\tc: 1\n\td: 2", "f").at("a.b.c") == Value(1));
}

TEST_CASE("YAML anchors and merge keys are followed") {
  const Value value = parse_yaml("base: &b {x: 1, y: 2}\nmine: {<<: *b, y: 3}", "f");
  CHECK(value.at("mine.x") == Value(1));
  CHECK(value.at("mine.y") == Value(3));
}

TEST_CASE("a broken document names its line and the fix") {
  check_mentions(error_in("{\n\"model\": {\"layers\": 2"), {"f:2", "truncated"});
  check_mentions(error_in("{\"a\": 1,\n\"a\": 2}"), {"f:2", "twice"});
  check_mentions(error_in("{\"a\": 1,\n}"), {"f:2", "a comma stands before"});
  check_mentions(error_in("[1, /* two */ ]"), {"f:1", "a comma stands before"});
  for (const char* text : {"[NaN]", "[Infinity]", "[-Infinity]"}) check_mentions(error_in(text), {"quotation marks"});
  check_mentions(error_in("a: [1\nb: 2"), {"f:", "not valid YAML"});
  check_mentions(error_in("a: 1\n---\nb: 2"), {"f:3", "second"});
  check_mentions(error_in(" \n"), {"empty"});
}

TEST_CASE("nesting and aliases have limits") {
  check_mentions(error_in(std::string(100'000, '[')), {"limit of 64"});
  std::string bomb = "a0: &a0 " + std::string(100'000, 'x') + "\n";
  for (int level = 1; level < 30; ++level) {
    const std::string below = "*a" + std::to_string(level - 1);
    bomb += join(std::vector<std::string>{"a" + std::to_string(level), ": &a", std::to_string(level), " [", below, ", ",
                                          below, "]\n"},
                 "");
  }
  check_mentions(error_in(bomb), {"expands past the limit"});
  std::string anchored = "a: ";
  for (int level = 0; level < 60; ++level) anchored += "&n" + std::to_string(level) + " [";
  check_mentions(error_in(anchored + std::string(1'500'000, 'x') + std::string(60, ']')), {"expands past the limit"});
  check_mentions(error_in("a: " + std::string(3 << 20, 'x')), {"limit of 2 MiB", "JSON"});
}

TEST_CASE("a file reads the same however it was saved") {
  using namespace std::string_literals;
  const ScratchFolder folder;
  for (const std::string& bytes : {"a\né\n"s,
                                   "\xef\xbb\xbf"
                                   "a\r\né\r\n"s,
                                   "a\ré\r"s,
                                   "\xff\xfe"
                                   "a\0\r\0\n\0\xe9\0\n\0"s,
                                   "\xfe\xff\0a\0\n\0\xe9\0\n"s}) {
    CHECK(read_text_file(folder.write("é f.txt", bytes)) == "a\né\n");
  }
  check_mentions(input_error_of([&] { read_text_file(folder.path()); }), {"folder"});
  check_mentions(input_error_of([&] { read_text_file(folder.write("b", "ab\0c"s)); }), {"binary"});
  check_mentions(input_error_of([&] { read_text_file(folder.write("b", "a\0b\0"s)); }), {"without a byte-order mark"});
  check_mentions(input_error_of([] { read_text_file("/dev/zero"); }), {"limit of 32 MiB"});
}

TEST_CASE("a file that is not committed leaves the earlier one and nothing else") {
  const ScratchFolder folder;
  const auto path = folder.write("best.json", "old");
  AtomicFile(path).append("new");
  CHECK(read_text_file(path) == "old");
  CHECK(std::distance(std::filesystem::directory_iterator(folder.path()), {}) == 1);
}

TEST_CASE("numbers count however they are written") {
  for (const char* text : {"100000000", "1e8", "100000000.0", "'100000000'", "100_000_000"}) {
    CHECK(Setting{"k", parse_yaml(text, "f")}.integer(0, 1 << 30) == 100'000'000);
  }
  for (const char* text : {"true", "1.5", "-1", "1e30", ".nan", "many", "[1]"}) {
    check_mentions(input_error_of([&] { Setting{"k", parse_yaml(text, "f"), {"f", 4}}.integer(0, 9); }),
                   {"f:4: k is", "from 0 to 9"});
  }
}

TEST_CASE("sizes are read and shown with their units") {
  CHECK(parse_bytes("70GB") == 70'000'000'000);
  CHECK(parse_bytes("64 GiB") == 64 * gibibyte);
  CHECK(parse_bytes("8M") == 8 * mebibyte);
  CHECK_FALSE(parse_bytes("-1"));
  CHECK(format_count(-1'234'567) == "-1,234,567");
  CHECK(format_bytes(3 * gibibyte / 2) == "1.50 GiB");
  CHECK(printable("a\x1b[2J\n") == "a?[2J\n");
}

}  // namespace
}  // namespace stepcast::testing
