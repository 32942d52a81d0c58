#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "sim/base/text.hpp"
#include "sim/formats/shell/parser.hpp"

namespace stepcast::shell {
namespace {

bool is_one_of(char letter, std::string_view letters) { return letters.find(letter) != std::string_view::npos; }

}  // namespace

char Parser::take() {
  if (at_end()) return '\0';
  const char letter = text_[at_++];
  here_.line += letter == '\n';
  if (at_ == skip_from_) {
    for (; at_ < skip_to_; ++at_) here_.line += text_[at_] == '\n';
  }
  return letter;
}

bool Parser::accept(std::string_view token) {
  if (!sees(token)) return false;
  for (std::size_t count = 0; count < token.size(); ++count) take();
  return true;
}

void Parser::expect(std::string_view token, int opened_line) {
  if (!accept(token)) fail(opened_line, fmt::format("what starts here lacks its closing {}", token));
}

/// Blanks after the backslash are forgiven: editors and web pages add them.
bool Parser::skip_continuation() {
  if (peek() != '\\') return false;
  std::size_t ahead = 1;
  while (is_one_of(peek(ahead), " \t")) ++ahead;
  return (peek(ahead) == '\n' || peek(ahead) == '\0') && accept(text_.substr(at_, ahead + 1));
}

void Parser::skip_blanks() {
  while (accept(" ") || accept("\t") || skip_continuation()) {
  }
  if (peek() != '#') return;
  while (!at_end() && peek() != '\n') take();
}

void Parser::skip_lines() {
  do skip_blanks();
  while (accept("\n"));
}

std::string Parser::name() {
  std::string letters;
  while (std::isalnum(static_cast<unsigned char>(peek())) || peek() == '_') letters += take();
  return letters;
}

void Parser::fail(int line, const std::string& problem) const {
  throw InputError({here_.source, line}, problem + "; mend the script there, or copy it again if it is truncated");
}

Word Parser::word() { return word_until(" \t\n;&|<>()", false); }

Word Parser::word_until(std::string_view stops, bool quoted) {
  const Nesting nesting(depth_, here_);
  const bool in_quotation = quoted && (stops.empty() || stops == "\"");
  Word parts;
  while (!at_end() && !is_one_of(peek(), stops)) {
    if (peek() == '\\') {
      add_escape(parts, quoted);
    } else if (peek() == '$') {
      add_dollar(parts, quoted);
    } else if (peek() == '`') {
      add_backticks(parts, quoted);
    } else if ((peek() == '"' && !in_quotation) || (peek() == '\'' && !quoted)) {
      add_quotation(parts);
    } else {
      add_text(parts, text_.substr(at_, 1), quoted);
      take();
    }
  }
  return parts;
}

/// A literal never spans lines, so that each flag in it has one.
void Parser::add_text(Word& word, std::string_view text, bool quoted) const {
  if (word.empty() || word.back().kind != Part::Kind::literal || word.back().quoted != quoted ||
      word.back().line != here_.line) {
    word.push_back({.quoted = quoted, .line = here_.line});
  }
  word.back().text += text;
}

void Parser::add_escape(Word& word, bool quoted) {
  if (skip_continuation()) return;
  take();
  if (quoted && !is_one_of(peek(), "$`\"\\")) return add_text(word, "\\", true);
  add_text(word, std::string(1, take()), true);
}

void Parser::add_quotation(Word& word) {
  const int opened = here_.line;
  if (take() == '\'') {
    add_text(word, "", true);
    for (; !at_end() && peek() != '\''; take()) add_text(word, text_.substr(at_, 1), true);
    return expect("'", opened);
  }
  Word inside = word_until("\"", true);
  expect("\"", opened);
  if (inside.empty()) add_text(word, "", true);
  for (Part& part : inside) word.push_back(std::move(part));
}

void Parser::add_backticks(Word& word, bool quoted) {
  const Origin opened = here_;
  std::string inside;
  for (take(); !at_end() && peek() != '`'; inside += take()) {
    if (peek() == '\\' && is_one_of(peek(1), "$`\\")) take();
  }
  expect("`", opened.line);
  word.push_back({.kind = Part::Kind::command,
                  .quoted = quoted,
                  .line = opened.line,
                  .script = Parser(inside, opened, depth_).whole_script()});
}

void Parser::add_dollar(Word& word, bool quoted) {
  take();
  Part part{.kind = Part::Kind::parameter, .quoted = quoted, .line = here_.line};
  if (accept("((")) {
    part.kind = Part::Kind::arithmetic;
    part.operand = expression();
  } else if (accept("[")) {
    part.kind = Part::Kind::arithmetic;
    part.operand = word_until("]", true);
    expect("]", part.line);
  } else if (accept("(")) {
    part.kind = Part::Kind::command;
    part.script = list().parts;
    expect(")", part.line);
  } else if (accept("{")) {
    braced_parameter(part);
  } else if (is_one_of(peek(), "0123456789@*#?$!-")) {
    part.text = take();
  } else if (part.text = name(); part.text.empty()) {
    if (quoted || !is_one_of(peek(), "'\"")) add_text(word, "$", quoted);
    return;
  }
  word.push_back(std::move(part));
}

void Parser::braced_parameter(Part& part) {
  if (is_one_of(peek(), "#!") && peek(1) != '}') part.prefix = take();
  part.text = is_one_of(peek(), "@*#?$!-") ? std::string(1, take()) : name();
  if (accept("[")) {
    part.index = word_until("]", true);
    expect("]", part.line);
  }
  for (const std::string_view operation :
       {":-", ":=", ":+", ":?", "##", "%%", "//", "^^", ",,", "-", "=", "+", "?", "#", "%", "/", ":"}) {
    if (part.operation.empty() && accept(operation)) part.operation = operation;
  }
  part.operand = word_until("}", part.quoted);
  expect("}", part.line);
}

/// What stands between "((" and its "))".
Word Parser::expression() {
  const int opened = here_.line;
  Word parts;
  for (int open = 0;;) {
    for (Part& part : word_until("()", true)) parts.push_back(std::move(part));
    if (at_end() || (peek() == ')' && open == 0)) break;
    open += peek() == '(' ? 1 : -1;
    add_text(parts, std::string(1, take()), true);
  }
  expect("))", opened);
  return parts;
}

Word Parser::here_document() {
  if (skip_from_ != std::string_view::npos && at_ < skip_from_)
    fail(here_.line, "only one here-document a line is read");
  accept("-");
  skip_blanks();
  std::string delimiter;
  bool literal = false;
  for (const Part& part : word()) {
    delimiter += part.text;
    literal |= part.quoted;
  }
  const auto next_line = [&](std::size_t from) { return std::min(text_.find('\n', from), text_.size() - 1) + 1; };
  skip_from_ = next_line(at_);
  while (skip_from_ < text_.size() && text_[skip_from_ - 2] == '\\') skip_from_ = next_line(skip_from_);
  std::size_t end = skip_from_;
  while (end < text_.size() && trim(text_.substr(end, next_line(end) - end)) != delimiter) end = next_line(end);
  if (end >= text_.size()) fail(here_.line, fmt::format("this here-document lacks its closing {}", delimiter));
  skip_to_ = next_line(end);
  const std::string_view content = text_.substr(skip_from_, end - skip_from_);
  const Origin start{here_.source, here_.line + 1};
  if (literal) return {{.quoted = true, .line = start.line, .text = std::string(content)}};
  return Parser(content, start, depth_).word_until("", true);
}

}  // namespace stepcast::shell
