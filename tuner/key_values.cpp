#include "tuner/key_values.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "sim/base/document.hpp"
#include "sim/base/text.hpp"
#include "sim/job/keys.hpp"

namespace stepcast {
namespace {

constexpr std::size_t most_values = 4096;
constexpr std::int64_t largest_end = std::int64_t{1} << 48;
constexpr std::int64_t largest_factor = 1024;

void add_range(std::string_view text, const Origin& origin, std::vector<Value>& values) {
  const std::size_t dots = text.find("..");
  const std::string_view rest = text.substr(dots + 2);
  const std::size_t sign = rest.find_first_of("+*");
  const bool multiplies = sign != std::string_view::npos && rest[sign] == '*';
  const std::int64_t first = parse_integer(text.substr(0, dots)).value_or(-1);
  const std::int64_t last = parse_integer(rest.substr(0, sign)).value_or(-1);
  const std::int64_t step = sign == std::string_view::npos ? 1 : parse_integer(rest.substr(sign + 1)).value_or(0);
  const bool grows = multiplies ? first > 0 && step > 1 && step <= largest_factor : step > 0 && step <= largest_end;
  if (first < 0 || last < first || last > largest_end || !grows) {
    throw InputError(origin, fmt::format("\"{}\" is no range; write whole numbers in ascending order, as in 1..8, "
                                         "100..400+50 or 8..1024*2",
                                         text));
  }
  for (std::int64_t value = first; value <= last && values.size() <= most_values;
       value = multiplies ? value * step : value + step) {
    values.emplace_back(value);
  }
}

/// A path such as ../cluster.json is none.
bool is_range(std::string_view text) {
  return text.find("..") != std::string_view::npos && text.find('/') == std::string_view::npos;
}

}  // namespace

std::string known_key(std::string_view key, const Origin& origin) {
  return job_key_of({std::string(trim(key)), {}, origin}).name;
}

KeyValues parse_key_values(std::string_view text, const Origin& origin) {
  const std::size_t equals = text.find('=');
  if (equals == std::string_view::npos || equals + 1 == text.size()) {
    throw InputError(origin, fmt::format("\"{}\" gives no values; write KEY=V1,V2,... or KEY=A..B", text));
  }
  KeyValues result{known_key(text.substr(0, equals), origin)};
  std::vector<Value> values;
  for (const std::string_view item : split(text.substr(equals + 1), ',')) {
    if (is_range(item)) {
      add_range(trim(item), origin, values);
    } else {
      values.push_back(trim(item) == "unset" ? Value() : parse_scalar(trim(item)));
    }
  }
  if (values.size() > most_values) {
    throw InputError(origin, fmt::format("{} has more than {} values; give fewer, or a step as in 100..4000+100",
                                         result.key, most_values));
  }
  Job scratch;
  for (const Value& value : values) {
    if (!value.is_null()) find_job_key(result.key)->field.read(scratch, {result.key, value, origin});
    if (std::ranges::find(result.values, value) == result.values.end()) result.values.push_back(value);
  }
  return result;
}

std::string runs_text(const std::vector<Value>& some, const std::vector<Value>& all) {
  const auto is_chosen = [&](const Value& value) { return std::ranges::find(some, value) != some.end(); };
  std::vector<std::string> runs;
  for (auto first = std::ranges::find_if(all, is_chosen); first != all.end();) {
    const auto end = std::find_if_not(first, all.end(), is_chosen);
    if (end - first > 2 && first->get_if<std::string>() == nullptr) {
      runs.push_back(value_text(*first) + " to " + value_text(*(end - 1)));
    } else {
      for (; first != end; ++first) runs.push_back(value_text(*first));
    }
    first = std::find_if(end, all.end(), is_chosen);
  }
  return join(runs, ", ");
}

std::string value_text(const Value& value) {
  if (value.is_null()) return "unset";
  const auto* number = value.get_if<double>();
  return number != nullptr ? fmt::format("{}", *number) : plain_text(value);
}

}  // namespace stepcast
