#include "sim/job/fields.hpp"

#include <fmt/core.h>

#include "sim/base/document.hpp"

namespace stepcast::fields {
namespace {

template <class Integer>
Field whole_number(Place<Integer> place, Integer least, Integer most) {
  return {[=](Job& job, const Setting& setting) { place(job) = static_cast<Integer>(setting.integer(least, most)); },
          [=](const Job& job) { return least > 0 && peek(place, job) == 0 ? Value() : Value(peek(place, job)); },
          fmt::format(R"({{"type": "integer", "minimum": {}, "maximum": {}}})", least, most), resetter(place)};
}

/// 100 reads better than 100.0, and pastes into more places.
Value plainest(double number) {
  const auto whole = static_cast<std::int64_t>(number);
  return static_cast<double>(whole) == number ? Value(whole) : Value(number);
}

}  // namespace

Field flag(Place<bool> place) {
  return {[place](Job& job, const Setting& setting) { place(job) = setting.flag(); },
          [place](const Job& job) { return Value(peek(place, job)); }, R"({"type": "boolean"})", resetter(place)};
}

Field integer(Place<int> place, int least, int most) { return whole_number(place, least, most); }

Field integer(Place<std::int64_t> place, std::int64_t least, std::int64_t most) {
  return whole_number(place, least, most);
}

Field number(Place<double> place, double least, double most) {
  return {[=](Job& job, const Setting& setting) { place(job) = setting.number(least, most); },
          [place](const Job& job) { return plainest(peek(place, job)); },
          fmt::format(R"({{"type": "number", "minimum": {}, "maximum": {}}})", least, most), resetter(place)};
}

Field positive(Place<double> place, double most) {
  return {[=](Job& job, const Setting& setting) { place(job) = setting.positive(most); },
          [place](const Job& job) { return peek(place, job) == 0 ? Value() : plainest(peek(place, job)); },
          fmt::format(R"({{"type": "number", "exclusiveMinimum": 0, "maximum": {}}})", most), resetter(place)};
}

Field choice(std::vector<std::string> names, std::function<void(Job&, std::size_t)> set,
             std::function<std::size_t(const Job&)> get) {
  std::string schema = fmt::format(R"({{"enum": {}}})", to_json(names));
  auto reset = [set, get](Job& job) { set(job, get(blank_job(*job.optimizer.kind))); };
  auto read = [names, set = std::move(set)](Job& job, const Setting& setting) { set(job, setting.choice(names)); };
  auto write = [names = std::move(names), get = std::move(get)](const Job& job) { return Value(names.at(get(job))); };
  return {std::move(read), std::move(write), std::move(schema), std::move(reset)};
}

}  // namespace stepcast::fields
