#pragma once

#include <string>
#include <string_view>

#include "sim/base/value.hpp"

namespace stepcast {

inline constexpr int max_document_depth = 64;
inline constexpr int max_document_nodes = 4'000'000;  ///< After YAML aliases are expanded.

// Each parser throws an InputError that names `source` and the line. A key given twice is an error.

/// JSON, with comments allowed.
Value parse_json(std::string_view text, const std::string& source);
Value parse_yaml(std::string_view text, const std::string& source);
/// JSON or YAML, told apart by content.
Value parse_document(std::string_view text, const std::string& source);

/// What an unquoted YAML scalar means: null, a boolean, a number or else text.
Value parse_scalar(std::string_view text);

/// On one line where `indent` is negative.
std::string to_json(const Value& value, int indent = -1);
/// Text as it is, and anything else as JSON.
std::string plain_text(const Value& value);

}  // namespace stepcast
