#include "tests/support/errors.hpp"

#include <doctest/doctest.h>

#include "sim/base/errors.hpp"
#include "sim/base/text.hpp"

namespace stepcast::testing {

std::string input_error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const InputError& error) {
    return error.what();
  }
  return "no error";
}

void check_mentions(const std::string& text, std::initializer_list<std::string_view> pieces) {
  for (const std::string_view piece : pieces) {
    const std::string complaint = "\"" + std::string(piece) + "\" is not in: " + text;
    CHECK_MESSAGE(text.find(piece) != std::string::npos, complaint);
  }
}

void check_mentions(const std::vector<std::string>& lines, std::initializer_list<std::string_view> pieces) {
  check_mentions(join(lines, "\n"), pieces);
}

}  // namespace stepcast::testing
