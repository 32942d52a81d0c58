#include <algorithm>

#include "tuner/recommendation.hpp"
#include "tuner/search.hpp"

namespace stepcast {
namespace {

struct NamedScenario {
  const char* name;
  Scenario scenario;
};

/// About the errors of the collective model on single sweeps, and the range of slowdowns that users have reported.
std::vector<NamedScenario> stress_scenarios() {
  return {
      {"bandwidth 20% lower", {{.bandwidth_scale = 0.8}}},
      {"bandwidth 20% higher", {{.bandwidth_scale = 1.2}}},
      {"latency halved", {{.latency_scale = 0.5}}},
      {"latency doubled", {{.latency_scale = 2}}},
      {"interference halved", {{.interference_scale = 0.5}}},
      {"interference doubled", {{.interference_scale = 2}}},
      {"overlap slows kernels 1.0 times", {.overlap_slowdown = 1.0}},
      {"overlap slows kernels 1.8 times", {.overlap_slowdown = 1.8}},
  };
}

const Evaluation* find_simulated(const Evaluator& evaluator, const std::optional<Point>& point) {
  const auto found = point ? evaluator.results().find(*point) : evaluator.results().end();
  return found != evaluator.results().end() && found->second.simulated ? &found->second : nullptr;
}

void weigh_axis(const Survey& survey, const Point& recommended, int axis, Advice& advice) {
  const Space& space = survey.space;
  const double seconds = survey.searched.simulated(recommended).seconds;
  const bool safe = survey.standards.is_safe(survey.searched.simulated(recommended));
  const auto with = [&](std::size_t value) {
    Point point = recommended;
    point[axis] = value;
    return space.settled(point);
  };
  survey.searched.evaluate(
      points_along(space, recommended, space.choices_at(recommended), axis),
      [&](std::int64_t bytes) { return bytes <= survey.standards.memory_bytes() ? (1 + tie_share) * seconds : 0; });
  if (const auto undone = with(space.own_point()[axis])) {
    const Evaluation& evaluation = survey.searched.simulated(*undone);
    if (evaluation.valid) advice.saved_seconds = evaluation.seconds - seconds;
  }
  const std::vector<Value>& values = space.axes()[axis].values;
  for (std::size_t value = 0; value < values.size(); ++value) {
    const Evaluation* other = find_simulated(survey.searched, with(value));
    if (other != nullptr && other->seconds <= (1 + tie_share) * seconds &&
        (safe ? survey.standards.is_safe(*other) : survey.standards.fits(*other))) {
      advice.near_values.push_back(values[value]);
    }
  }
}

/// The user's settings, the recommendation, and the safe candidates that win with some other value of a key.
std::vector<Point> rivals_of(const Survey& survey, const Point& recommended) {
  constexpr double operations = 2e6;
  const double each = survey.searched.setup_of(recommended).operation_count();
  const auto count = static_cast<std::size_t>(std::clamp(operations / std::max(each, 1.0), 6.0, 32.0));
  std::vector<const Result*> ranking = ranked(survey.searched.results(), Goal::safest, survey.space, survey.standards);
  std::erase_if(ranking,
                [&](const Result* at) { return !at->second.simulated || !survey.standards.is_safe(at->second); });
  std::vector<Point> rivals{survey.space.own_point(), recommended};
  for (const Result* result : distinct(best_of_each_value(ranking, survey.space), count))
    rivals.push_back(result->first);
  return rivals;
}

}  // namespace

std::vector<Advice> advise(const Survey& survey, const Point& recommended) {
  const Space& space = survey.space;
  std::vector<Advice> all;
  for (OptionChange& change : changed_options(space.own_job(), space.job_at(recommended))) {
    const auto axis = std::ranges::find(space.axes(), change.key, &Axis::key);
    const auto index = static_cast<int>(axis - space.axes().begin());
    Advice& advice = all.emplace_back(Advice{std::move(change)});
    // A key without a move of its own follows from the new layout.
    if (axis == space.axes().end() || recommended[index] == space.own_point()[index]) continue;
    advice.change.from = axis->values[space.own_point()[index]];
    advice.changes_shards = axis->changes_shards;
    weigh_axis(survey, recommended, index, advice);
  }
  std::ranges::stable_sort(all, std::greater{}, [](const Advice& advice) { return advice.saved_seconds.value_or(-1); });
  return all;
}

std::vector<StressTest> stress_test(const Survey& survey, const Point& recommended) {
  const Space& space = survey.space;
  const bool own_fits = survey.standards.fits(survey.searched.simulated(space.own_point()));
  const std::vector<Point> rivals = rivals_of(survey, recommended);
  std::vector<StressTest> tests;
  for (const auto& [name, scenario] : stress_scenarios()) {
    Evaluator evaluator(space, survey.cluster, survey.crew, true, scenario);
    evaluator.evaluate(rivals);
    if (survey.crew.stopped) break;
    const Result& winner = *ranked(evaluator.results(), Goal::fastest, space, survey.standards).front();
    StressTest& test =
        tests.emplace_back(StressTest{name, evaluator.simulated(space.own_point()).seconds,
                                      evaluator.simulated(recommended).seconds, trial_of(space, winner)});
    test.holds = test.recommended_seconds <= (1 + 2 * tie_share) * test.winner.step_seconds &&
                 (!own_fits || test.recommended_seconds <= test.baseline_seconds);
  }
  return tests;
}

}  // namespace stepcast
