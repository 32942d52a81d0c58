#include "sim/base/decoding.hpp"

#include <algorithm>
#include <boost/locale/utf.hpp>
#include <iterator>

namespace stepcast {
namespace {

namespace utf = boost::locale::utf;

/// Returns the number of units used.
template <class Unit>
std::size_t append_units(std::basic_string_view<Unit> units, std::string& text) {
  auto at = units.begin();
  while (at != units.end()) {
    const auto ascii_end = std::find_if(at, units.end(), [](Unit unit) { return (unit & ~0x7f) != 0; });
    text.append(at, ascii_end);
    at = ascii_end;
    auto next = at;
    const utf::code_point code = utf::utf_traits<Unit>::decode(next, units.end());
    if (code == utf::incomplete) break;
    utf::utf_traits<char>::encode(code == utf::illegal ? '?' : code, std::back_inserter(text));
    at = code == utf::illegal ? at + 1 : next;
  }
  return at - units.begin();
}

}  // namespace

Encoding encoding_of(std::string_view start) {
  if (start.starts_with("\xfe\xff")) return Encoding::utf16_big_endian;
  return start.starts_with("\xff\xfe") ? Encoding::utf16_little_endian : Encoding::utf8;
}

std::size_t append_decoded(std::string_view bytes, Encoding encoding, std::string& text) {
  if (encoding == Encoding::utf8) return append_units(bytes, text);
  const std::size_t high = encoding == Encoding::utf16_big_endian ? 0 : 1;
  std::u16string units(bytes.size() / 2, 0);
  for (std::size_t at = 0; at < units.size(); ++at) {
    units[at] =
        static_cast<unsigned char>(bytes[2 * at + high]) << 8 | static_cast<unsigned char>(bytes[2 * at + 1 - high]);
  }
  return 2 * append_units<char16_t>(units, text);
}

std::string without_paste_marks(std::string_view text) {
  constexpr std::string_view no_break_space = "\u00a0";
  const auto may_start_mark = [](char letter) { return letter == '\x1b' || letter == '`' || letter == '\xc2'; };
  std::string clean;
  clean.reserve(text.size());
  while (!text.empty()) {
    std::size_t taken = 1;
    if (text.starts_with("\x1b[")) {
      taken = std::min(text.find_first_not_of("0123456789;", 2), text.size() - 1) + 1;
    } else if (text.starts_with("```") && (clean.empty() || clean.back() == '\n')) {
      taken = std::min(text.find('\n'), text.size());
    } else if (text.starts_with(no_break_space)) {
      taken = no_break_space.size();
      clean += ' ';
    } else {
      taken = std::find_if(text.begin() + 1, text.end(), may_start_mark) - text.begin();
      clean += text.substr(0, taken);
    }
    text.remove_prefix(taken);
  }
  return clean;
}

}  // namespace stepcast
