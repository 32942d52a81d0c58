#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace stepcast {

enum class Encoding { utf8, utf16_little_endian, utf16_big_endian };

/// By the byte-order mark.
Encoding encoding_of(std::string_view start);

/// Appends `bytes` to `text` as valid UTF-8, with "?" for what is no character. Returns how many were used: a
/// character that is cut off at the end is left for the next call.
std::size_t append_decoded(std::string_view bytes, Encoding encoding, std::string& text);

/// Drops what copying from a terminal, a chat or a web page adds: colour codes, code fences and no-break spaces.
std::string without_paste_marks(std::string_view text);

}  // namespace stepcast
