#include "executor/run/statistics.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <boost/math/distributions/students_t.hpp>
#include <cmath>
#include <limits>
#include <numeric>

#include "sim/base/text.hpp"

namespace stepcast::executor {

Measured summarise(std::vector<double> samples) {
  std::ranges::sort(samples);
  const auto quantile = [&](double share) {
    const double place = share * static_cast<double>(samples.size() - 1);
    return std::lerp(samples[static_cast<std::size_t>(place)], samples[static_cast<std::size_t>(std::ceil(place))],
                     place - std::floor(place));
  };
  const double median = quantile(0.5);
  return {median, median > 0 ? (quantile(0.75) - quantile(0.25)) / median : 0};
}

Estimate estimate(std::span<const double> samples) {
  const auto count = static_cast<double>(samples.size());
  const double mean = samples.empty() ? 0 : std::reduce(samples.begin(), samples.end()) / count;
  if (samples.size() < 2) return {mean, std::numeric_limits<double>::infinity()};
  double squares = 0;
  for (const double sample : samples) squares += (sample - mean) * (sample - mean);
  const double factor = boost::math::quantile(boost::math::students_t(count - 1), 0.975);
  return {mean, factor * std::sqrt(squares / (count - 1) / count)};
}

Estimate trimmed_estimate(std::vector<double> samples) {
  const std::size_t cut = samples.size() / 5;
  if (cut == 0) return estimate(samples);
  std::ranges::sort(samples);
  const std::span kept = std::span(samples).subspan(cut, samples.size() - 2 * cut);
  std::fill_n(samples.begin(), cut, kept.front());
  std::fill_n(samples.rbegin(), cut, kept.back());
  const double centre = estimate(samples).mean;
  double squares = 0;
  for (const double sample : samples) squares += (sample - centre) * (sample - centre);
  const auto count = static_cast<double>(kept.size());
  const double factor = boost::math::quantile(boost::math::students_t(count - 1), 0.975);
  return {estimate(kept).mean, factor * std::sqrt(squares / (count - 1) / count)};
}

double largest_over_ranks(Network& network, double value) {
  double largest = -std::numeric_limits<double>::infinity();
  for (const std::string& text : all_gather(network, fmt::format("{}", value))) {
    // What is no finite number counts as the worst.
    largest = std::max(largest, parse_number(text).value_or(std::numeric_limits<double>::infinity()));
  }
  return largest;
}

}  // namespace stepcast::executor
