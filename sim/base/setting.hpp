#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "sim/base/errors.hpp"
#include "sim/base/value.hpp"

namespace stepcast {

/// A value with its dotted key and its place, read as a given type. Every failure is an InputError that names the
/// place, the key and what would be right. Quoted numbers, `1e8` and `100.0` all count as numbers.
struct Setting {
  std::string key;
  Value value;
  Origin origin;

  bool flag() const;
  std::int64_t integer(std::int64_t least, std::int64_t most) const;
  double number(double least, double most) const;
  /// A number above zero.
  double positive(double most) const;
  std::string text() const;
  /// The index of the value among `names`, in any letter case.
  std::size_t choice(std::span<const std::string> names) const;
  std::vector<Setting> items() const;
  std::vector<Setting> members() const;

  /// The last part of the key.
  std::string_view name() const;
  /// "KEY is VALUE, but it must be `expected`".
  [[noreturn]] void reject(std::string_view expected) const;
  /// Rejects the key itself, suggesting the nearest of the names that are `known` beside it.
  [[noreturn]] void reject_unknown(std::span<const std::string> known) const;
};

/// Refuses a `version` that is newer than `known`.
void require_known_version(const Setting& version, int known);

}  // namespace stepcast
