#include "sim/base/quoting.hpp"

#include <doctest/doctest.h>

#include "sim/base/decoding.hpp"
#include "sim/base/document.hpp"
#include "sim/base/text.hpp"
#include "tests/support/process.hpp"

namespace stepcast::testing {
namespace {

TEST_CASE("bash reads a quoted word as the text that it was") {
  for (const std::string text : {"plain/path-1.json", "", "my file", "it's", "$HOME `pwd` $(pwd)", "*", "~", "a;b&c|d",
                                 "[1,2]", "{a,b}", "é", "a\\", "two\nlines", "\x1b[2J'", "\xe9", "\u009b"}) {
    const std::string word = shell_word(text);
    CHECK(printable(word) == word);
    CHECK(run_process("bash", {"-c", "printf '<%s>' " + word}).out == "<" + text + ">");
  }
  CHECK(shell_word("plain/path-1.json") == "plain/path-1.json");
}

TEST_CASE("a cell is never a formula, and never two cells") {
  CHECK(csv_cell("=1+1") == "'=1+1");
  CHECK(csv_cell(" @SUM(A1)") == "' @SUM(A1)");
  CHECK(csv_cell("-2+3") == "'-2+3");
  CHECK(csv_cell("+a,\"b\"") == "\"'+a,\"\"b\"\"\"");
  CHECK(csv_cell("\t=1") == "?=1");
  CHECK(csv_cell("a;=1") == "\"a;=1\"");
  CHECK(csv_cell("-1.5e3") == "-1.5e3");
  CHECK(csv_cell("").empty());
}

TEST_CASE("markup and Graphviz take text as text") {
  CHECK(markup_text("<a b='c'>\"é\" &lt;\x01\xff") == "&lt;a b=&#39;c&#39;&gt;&quot;é&quot; &amp;lt;??");
  CHECK(dot_string("a\"]; \\N &lt;\nb\\") == R"("a\"]; \\N &amp;lt;\nb\\")");
}

TEST_CASE("no kind of control character reaches the terminal") {
  const std::string right_to_left{'\xe2', '\x80', '\xae'};
  CHECK(printable("\x1b]0;x\a\r\x7f|\u009b|\x9b|" + right_to_left + "|\xe2\x82") == "?]0;x???|?|?|?|??");
  CHECK(printable("é 層 😀\n") == "é 層 😀\n");
  for (const std::string& text : {std::string("é\u009b2J"), std::string("\x7f"), right_to_left}) {
    CHECK(printable(to_json(text)) == to_json(text));
    CHECK(parse_json(to_json(text), "f") == Value(text));
  }
  CHECK(to_json("é") == "\"é\"");
}

TEST_CASE("text decodes the same wherever it is cut in two") {
  using namespace std::string_view_literals;
  for (const std::string_view bytes : {"ab\xc3\xa9\xf0\x9f\x98\x80\xff!"sv, "a\0b\0\xe9\0\x3d\xd8\0\xde\0\xdc!\0"sv}) {
    const Encoding encoding = bytes[1] == 0 ? Encoding::utf16_little_endian : Encoding::utf8;
    for (std::size_t cut = 0; cut <= bytes.size(); ++cut) {
      std::string text;
      const std::size_t used = append_decoded(bytes.substr(0, cut), encoding, text);
      append_decoded(bytes.substr(used), encoding, text);
      CHECK(text == "abé😀?!");
    }
  }
}

}  // namespace
}  // namespace stepcast::testing
