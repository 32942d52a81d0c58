#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "sim/base/errors.hpp"
#include "sim/base/value.hpp"

namespace stepcast {

/// A job key and the values to try for it.
struct KeyValues {
  std::string key;
  std::vector<Value> values;
};

/// Reads KEY=V1,V2,... Each V is one value, nothing for the default, or whole numbers as A..B, A..B+STEP or
/// A..B*FACTOR. Repeats are dropped. An unknown key or a value that it cannot take is an InputError.
KeyValues parse_key_values(std::string_view text, const Origin& origin);

/// The dotted key as the job file spells it, or an InputError that suggests the nearest.
std::string known_key(std::string_view key, const Origin& origin);

/// "bucket_cap_mb" of "optimizer.bucket_cap_mb".
inline std::string short_name(const std::string& key) { return key.substr(key.find('.') + 1); }

/// Some of a key's values, with those that are neighbours among `all` as runs: "2, 8 to 64".
std::string runs_text(const std::vector<Value>& some, const std::vector<Value>& all);

/// A value as a user would type it; "unset" for null.
std::string value_text(const Value& value);

}  // namespace stepcast
