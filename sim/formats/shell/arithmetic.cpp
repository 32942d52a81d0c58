#include "sim/formats/shell/arithmetic.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>

#include "sim/base/text.hpp"
#include "sim/formats/shell/syntax.hpp"

namespace stepcast::shell {
namespace {

using Number = std::optional<std::int64_t>;

struct Operator {
  std::string_view symbol;
  int precedence;
};

// A symbol comes before any shorter one that it starts with.
constexpr auto operators = std::to_array<Operator>({{"**", 11},
                                                    {"<<", 8},
                                                    {">>", 8},
                                                    {"<=", 7},
                                                    {">=", 7},
                                                    {"==", 6},
                                                    {"!=", 6},
                                                    {"&&", 2},
                                                    {"||", 1},
                                                    {"*", 10},
                                                    {"/", 10},
                                                    {"%", 10},
                                                    {"+", 9},
                                                    {"-", 9},
                                                    {"<", 7},
                                                    {">", 7},
                                                    {"&", 5},
                                                    {"^", 4},
                                                    {"|", 3}});

/// Sizes in a launch script are far below 2^53, so a result beyond that is a mistake, not a wrap-around to follow.
Number exact(double value) { return std::abs(value) < 0x1p53 ? Number(static_cast<std::int64_t>(value)) : Number(); }

Number apply(std::string_view symbol, Number first, Number second) {
  if (!first || !second) return {};
  const std::int64_t left = *first;
  const std::int64_t right = *second;
  const auto wide = static_cast<double>(left);
  if (symbol == "+") return exact(wide + right);
  if (symbol == "-") return exact(wide - right);
  if (symbol == "*") return exact(wide * right);
  if (symbol == "**") return right < 0 ? Number() : exact(std::pow(wide, right));
  if (symbol == "<<" || symbol == ">>") return exact(std::floor(wide * std::exp2(symbol == "<<" ? right : -right)));
  if (symbol == "/" || symbol == "%") return right == 0 ? Number() : symbol == "/" ? left / right : left % right;
  if (symbol == "&&" || symbol == "||") return symbol == "&&" ? left && right : left || right;
  if (symbol == "&" || symbol == "|") return symbol == "&" ? left & right : left | right;
  if (symbol == "^") return left ^ right;
  if (symbol == "!=") return left != right;
  return (symbol[0] == '<' && left < right) || (symbol[0] == '>' && left > right) ||
         (symbol.back() == '=' && left == right);
}

class Calculator {
 public:
  Calculator(std::string_view text, const ArithmeticVariables& variables) : rest_(text), variables_(variables) {}

  Number whole() {
    Number value = conditional();
    while (accept(",")) value = conditional();
    return rest_.empty() ? value : Number();
  }

 private:
  bool accept(std::string_view token) {
    rest_ = trim(rest_);
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  Number conditional() {
    const Number condition = binary(1);
    if (!accept("?")) return condition;
    const Number chosen = nested(0);
    const Number other = accept(":") ? nested(0) : Number();
    return !condition ? condition : *condition != 0 ? chosen : other;
  }

  /// Every recursion passes through here, and so is bounded.
  Number nested(int least_precedence) {
    if (depth_ >= max_nesting) return {};
    ++depth_;
    const Number value = least_precedence == 0 ? conditional() : binary(least_precedence);
    --depth_;
    return value;
  }

  Number binary(int least_precedence) {
    for (Number value = unary();;) {
      rest_ = trim(rest_);
      const auto* found =
          std::ranges::find_if(operators, [&](const Operator& op) { return rest_.starts_with(op.symbol); });
      if (found == operators.end() || found->precedence < least_precedence) return value;
      accept(found->symbol);
      value = apply(found->symbol, value, nested(found->precedence + (found->symbol == "**" ? 0 : 1)));
    }
  }

  Number unary() {
    constexpr int above_all = 12;
    if (const bool up = accept("++"); up || accept("--")) {
      const std::string name = word();
      return assign(name, apply("+", variables_.get(name), up ? 1 : -1));
    }
    if (accept("-")) return apply("-", 0, nested(above_all));
    if (accept("+")) return nested(above_all);
    if (accept("!")) return apply("==", 0, nested(above_all));
    if (accept("(")) {
      const Number value = nested(0);
      return accept(")") ? value : Number();
    }
    const std::string name = word();
    if (name.empty()) return {};
    if (!std::isdigit(static_cast<unsigned char>(name[0]))) return variable(name);
    const Number literal = parse_integer(name);
    return literal ? exact(static_cast<double>(*literal)) : literal;
  }

  Number variable(const std::string& name) {
    if (const bool up = accept("++"); up || accept("--")) {
      const Number before = variables_.get(name);
      assign(name, apply("+", before, up ? 1 : -1));
      return before;
    }
    for (const std::string_view symbol : {"+=", "-=", "*=", "/="}) {
      if (accept(symbol)) return assign(name, apply(symbol.substr(0, 1), variables_.get(name), nested(0)));
    }
    return !rest_.starts_with("==") && accept("=") ? assign(name, nested(0)) : variables_.get(name);
  }

  Number assign(const std::string& name, Number value) {
    variables_.set(name, value);
    return value;
  }

  std::string word() {
    rest_ = trim(rest_);
    const auto* end =
        std::ranges::find_if(rest_, [](unsigned char letter) { return !std::isalnum(letter) && letter != '_'; });
    std::string found(rest_.begin(), end);
    rest_.remove_prefix(found.size());
    return found;
  }

  std::string_view rest_;
  const ArithmeticVariables& variables_;
  int depth_ = 0;
};

}  // namespace

std::optional<std::int64_t> calculate(std::string_view expression, const ArithmeticVariables& variables) {
  return Calculator(expression, variables).whole();
}

}  // namespace stepcast::shell
