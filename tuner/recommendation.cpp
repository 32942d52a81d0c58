#include "tuner/recommendation.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "sim/base/text.hpp"
#include "sim/base/units.hpp"
#include "sim/plan/planner.hpp"

namespace stepcast {
namespace {

std::vector<const Result*> simulated_ranking(const Survey& survey, const Evaluator& evaluator, Goal goal) {
  std::vector<const Result*> ranking = ranked(evaluator.results(), goal, survey.space, survey.standards);
  std::erase_if(ranking, [&](const Result* at) { return !at->second.simulated || !survey.standards.fits(at->second); });
  return ranking;
}

/// Of the results that are as safe as the leader and tie with it, the one with the fewest changes.
const Result& simplest_near_leader(const Survey& survey, const Evaluator& evaluator) {
  const Standards& standards = survey.standards;
  const std::vector<const Result*> ranking = simulated_ranking(survey, evaluator, Goal::safest);
  const Evaluation& leader = ranking.front()->second;
  const Point& own = survey.space.own_point();
  const double own_seconds = evaluator.results().at(own).seconds;
  const bool own_is_safe = standards.is_safe(evaluator.results().at(own));
  const Result* simplest = ranking.front();
  for (const Result* result : ranking) {
    const Evaluation& rival = result->second;
    if (rival.seconds > (1 + tie_share) * leader.seconds || standards.is_safe(rival) != standards.is_safe(leader) ||
        standards.is_sound(rival) != standards.is_sound(leader)) {
      break;
    }
    // A change that only ties with the user's settings is not worth making.
    if (result->first != own && own_is_safe && (1 + tie_share) * rival.seconds > own_seconds) continue;
    if (survey.space.changes_at(result->first) < survey.space.changes_at(simplest->first)) simplest = result;
  }
  return *simplest;
}

/// The point with some of its changes put back: any few of them, or any of a few.
std::vector<Point> partly_undone(const Space& space, const Point& point) {
  constexpr std::size_t most_for_all_subsets = 6;
  std::vector<std::size_t> changed;
  for (std::size_t axis = 0; axis < point.size(); ++axis) {
    if (point[axis] != space.own_point()[axis]) changed.push_back(axis);
  }
  std::vector<Point> points{point};
  for (const std::size_t axis : changed) {
    const std::size_t count = points.size();
    for (std::size_t index = 0; index < count; ++index) {
      const int undone = space.changes_at(point) - space.changes_at(points[index]);
      if (changed.size() > most_for_all_subsets && undone >= 2) continue;
      points.push_back(points[index]);
      points.back()[axis] = space.own_point()[axis];
    }
  }
  std::vector<Point> settled;
  for (const Point& candidate : points) {
    if (auto valid = space.settled(candidate)) settled.push_back(std::move(*valid));
  }
  return settled;
}

Point simplify(const Survey& survey) {
  Point simplest = simulated_ranking(survey, survey.searched, Goal::safest).front()->first;
  for (Point before; simplest != before && !survey.crew.stopped;) {
    before = simplest;
    survey.searched.evaluate(partly_undone(survey.space, simplest));
    simplest = simplest_near_leader(survey, survey.searched).first;
  }
  return simplest_near_leader(survey, survey.searched).first;
}

/// What keeps a candidate that fits from being safe.
std::vector<std::string> risks_of(const Survey& survey, const Point& point) {
  const Standards& standards = survey.standards;
  const Evaluation& evaluation = survey.exact.simulated(point);
  std::vector<std::string> risks;
  if (standards.is_safe(evaluation)) return risks;
  if (!standards.has_margin(evaluation)) {
    risks.push_back(fmt::format("it leaves only {} of memory free",
                                format_bytes(standards.memory_bytes() - evaluation.peak_bytes)));
  }
  if (standards.newly_crowds_sms(evaluation)) {
    risks.emplace_back("its concurrent collectives ask for more SMs than the GPU has, and can hang");
  }
  for (const UpstreamDefect& defect : make_plan(survey.space.job_at(point), survey.cluster.gpus_per_node()).defects) {
    if (standards.is_new(defect.id)) risks.push_back(defect.description);
  }
  return risks;
}

}  // namespace

Verdict judge(const Survey& survey) {
  std::vector<Point> finalists{survey.space.own_point(), simplify(survey)};
  const std::size_t count = survey.crew.stopped ? 1 : 3;
  for (const Goal goal : {Goal::fastest, Goal::safest}) {
    for (const Result* result : distinct(simulated_ranking(survey, survey.searched, goal), count)) {
      finalists.push_back(result->first);
    }
  }
  survey.exact.insist(finalists);
  return {simulated_ranking(survey, survey.exact, Goal::fastest).front()->first,
          simplest_near_leader(survey, survey.exact).first};
}

std::string why_not_best(const Survey& survey, const Verdict& verdict) {
  if (verdict.best == verdict.recommended) return {};
  const std::vector<std::string> risks = risks_of(survey, verdict.best);
  if (!risks.empty()) return join(risks, "; ");
  const double gain =
      1 - survey.exact.simulated(verdict.best).seconds / survey.exact.simulated(verdict.recommended).seconds;
  return fmt::format("it changes more keys to gain {:.2f}%, which is within the noise between two runs", 100 * gain);
}

std::string caution_about(const Survey& survey, const Point& recommended) {
  const std::vector<std::string> risks = risks_of(survey, recommended);
  return risks.empty() ? "" : "no setting that fits is without risk. Of the recommended one: " + join(risks, "; ");
}

Trial trial_of(const Space& space, const Result& result) {
  Trial trial{{}, result.second.seconds, result.second.peak_bytes};
  for (std::size_t index = 0; index < space.axes().size(); ++index) {
    const Axis& axis = space.axes()[index];
    const std::size_t own = space.own_point()[index];
    if (result.first[index] != own)
      trial.changes.push_back({axis.key, axis.values[own], axis.values[result.first[index]]});
  }
  // Without the changes that follow from those, the trial would be another job, or none that the framework takes.
  for (OptionChange& change : changed_options(space.own_job(), space.job_at(result.first))) {
    if (std::ranges::count(trial.changes, change.key, &OptionChange::key) == 0)
      trial.changes.push_back(std::move(change));
  }
  return trial;
}

}  // namespace stepcast
