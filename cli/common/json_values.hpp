#pragma once

#include <cmath>
#include <cstdint>
#include <optional>

#include "sim/base/value.hpp"

namespace stepcast::cli {

// In a command's JSON, what is not known is null.

template <class Number>
Value or_null(std::optional<Number> number) {
  return number ? Value(*number) : Value();
}

inline Value positive_or_null(std::int64_t count) { return count > 0 ? Value(count) : Value(); }
inline Value finite_or_null(double number) { return std::isfinite(number) ? Value(number) : Value(); }

}  // namespace stepcast::cli
