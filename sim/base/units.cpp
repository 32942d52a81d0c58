#include "sim/base/units.hpp"

#include <fmt/core.h>

#include <array>
#include <cmath>

#include "sim/base/text.hpp"

namespace stepcast {

std::string format_count(std::int64_t count) {
  std::string digits = std::to_string(count);
  for (auto at = std::ssize(digits) - 3; at > (count < 0 ? 1 : 0); at -= 3) digits.insert(at, ",");
  return digits;
}

std::string format_bytes(std::int64_t bytes) {
  constexpr std::array units{"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
  auto size = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; std::abs(size) >= 1024 && unit + 1 < units.size(); ++unit) size /= 1024;
  return fmt::format("{:.{}f} {}", size, unit == 0 ? 0 : 2, units[unit]);
}

std::string format_seconds(double seconds) {
  if (std::abs(seconds) >= 1) return fmt::format("{:.3f} s", seconds);
  if (std::abs(seconds) >= 1e-3) return fmt::format("{:.2f} ms", seconds * 1e3);
  return fmt::format("{:.1f} us", seconds * 1e6);
}

std::optional<std::int64_t> parse_bytes(std::string_view text) {
  const std::string word = lower_case(trim(text));
  const auto unit_at = std::min(word.find_first_of("bkmgt"), word.size());
  const std::string unit = word.substr(unit_at);
  auto bytes = parse_number(word.substr(0, unit_at));
  if (bytes && !unit.empty() && unit != "b") {
    const auto power = static_cast<double>(std::string_view("bkmgt").find(unit[0]));
    const std::string rest = unit.substr(1);
    if (power == 0 || (!rest.empty() && rest != "b" && rest != "i" && rest != "ib")) return std::nullopt;
    *bytes *= std::pow(rest == "b" ? 1000 : 1024, power);
  }
  if (!bytes || *bytes < 0 || *bytes > 0x1p62) return std::nullopt;
  return std::llround(*bytes);
}

}  // namespace stepcast
