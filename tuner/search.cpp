#include "tuner/search.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <random>
#include <set>
#include <utility>

#include "tuner/ranking.hpp"

namespace stepcast {
namespace {

/// Calls `visit` with batches of the settled points that differ from the user's only on `axes`, and suit their layout.
template <class Visit>
void for_each_batch(const Space& space, const std::vector<int>& axes, std::size_t batch_size, const Crew& crew,
                    const Visit& visit) {
  Point point = space.own_point();
  for (const int axis : axes) point[axis] = 0;
  std::vector<Point> batch;
  Point context;
  Choices choices;
  const auto suits = [&] {
    const Point now = space.context_of(point);
    if (now == point) return true;
    if (std::exchange(context, now) != now) choices = space.choices_at(now);
    return std::ranges::all_of(axes, [&](int axis) { return std::ranges::binary_search(choices[axis], point[axis]); });
  };
  for (bool more = true; more && !crew.stopped;) {
    if (suits() && space.settled(point) == point) batch.push_back(point);
    more = next_combination(space, axes, point);
    if (batch.size() == batch_size || !more) visit(std::exchange(batch, {}));
  }
}

std::vector<int> axes_reaching(const Space& space, Reach least) {
  std::vector<int> axes;
  for (int axis = 0; axis < std::ssize(space.axes()); ++axis) {
    if (space.axes()[axis].reach >= least) axes.push_back(axis);
  }
  return axes;
}

class Descent {
 public:
  Descent(const Space& space, const Standards& standards, Evaluator& evaluator, const Crew& crew)
      : space_(space), standards_(standards), evaluator_(evaluator), crew_(crew) {
    // The effort goes by the size of a step, not by the clock, so that a search gives the same result anywhere.
    constexpr double operations = 1e8;
    const double each = evaluator.setup_of(space.own_point()).operation_count();
    budget_ = static_cast<std::size_t>(std::clamp(operations / std::max(each, 1.0), 300.0, 3000.0));
  }

  void run() {
    constexpr std::size_t batch_size = 128;
    const auto evaluate_batch = [&](const std::vector<Point>& batch) { evaluate(batch); };
    expand({space_.own_point()});
    if (space_.size() <= static_cast<double>(budget_)) {
      for_each_batch(space_, axes_reaching(space_, Reach::optimizer), batch_size, crew_, evaluate_batch);
      return;
    }
    // Layouts are valid only in certain combinations, between which no single change leads.
    for_each_batch(space_, axes_reaching(space_, Reach::workload), batch_size, crew_, evaluate_batch);
    budget_ += evaluator_.results().size();
    descend(Goal::fastest, 1);
    sample(budget_ / 10);
    descend_for_speed();
    descend(Goal::leanest, 1);
    while (evaluator_.results().size() < budget_ && explore()) {
    }
    descend_for_speed();
  }

 private:
  void evaluate(const std::vector<Point>& points) {
    constexpr double slack = 1 + 2 * tie_share;
    const std::vector<const Result*> front = front_of(evaluator_.results(), standards_, true);
    evaluator_.evaluate(points, [&](std::int64_t bytes) {
      if (bytes > standards_.memory_bytes()) return 0.0;
      const auto larger =
          std::ranges::upper_bound(front, bytes, {}, [](const Result* at) { return at->second.peak_bytes; });
      return larger == front.begin() ? no_limit : slack * (*(larger - 1))->second.seconds;
    });
  }

  std::vector<const Result*> ranking(Goal goal) const { return ranked(evaluator_.results(), goal, space_, standards_); }

  /// Random settings of the optimizer and the environment, around the best workload so far.
  void sample(std::size_t count) {
    std::mt19937 random(1);
    Point point = ranking(Goal::fastest).front()->first;
    const Choices choices = space_.choices_at(point);
    std::vector<Point> points;
    for (std::size_t attempt = 0; attempt < 4 * count && points.size() < count; ++attempt) {
      for (std::size_t axis = 0; axis < point.size(); ++axis) {
        if (space_.axes()[axis].reach != Reach::workload) point[axis] = choices[axis][random() % choices[axis].size()];
      }
      if (auto settled = space_.settled(point)) points.push_back(std::move(*settled));
    }
    evaluate(points);
  }

  /// Tries every single change of each point that has not had its turn. Returns whether there was any.
  bool expand(const std::vector<Point>& centres) {
    std::vector<Point> points;
    bool any = false;
    for (const Point& centre : centres) {
      if (!expanded_.insert(centre).second) continue;
      any = true;
      const Choices choices = space_.choices_at(centre);
      for (int axis = 0; axis < std::ssize(centre); ++axis) {
        for (Point& point : points_along(space_, centre, choices, axis)) points.push_back(std::move(point));
      }
    }
    if (any) evaluate(points);
    return any && !crew_.stopped;
  }

  /// Tries each two axes one value up or down, for settings that pay only together.
  bool expand_in_pairs(const Point& centre) {
    if (!paired_.insert(centre).second) return false;
    std::vector<std::pair<std::size_t, int>> moves;
    const Choices choices = space_.choices_at(centre);
    for (std::size_t axis = 0; axis < centre.size(); ++axis) {
      const auto here = std::ranges::equal_range(choices[axis], centre[axis]);
      if (here.begin() != choices[axis].begin()) moves.emplace_back(axis, *(here.begin() - 1));
      if (here.end() != choices[axis].end()) moves.emplace_back(axis, *here.end());
    }
    std::vector<Point> points;
    for (const auto& [first, first_value] : moves) {
      for (const auto& [second, second_value] : moves) {
        if (second <= first) continue;
        Point point = centre;
        point[first] = first_value;
        point[second] = second_value;
        if (auto settled = space_.settled(point)) points.push_back(std::move(*settled));
      }
    }
    evaluate(points);
    return !crew_.stopped;
  }

  static std::vector<Point> points_of(const std::vector<const Result*>& results) {
    std::vector<Point> points;
    points.reserve(results.size());
    for (const Result* result : results) points.push_back(result->first);
    return points;
  }

  void descend(Goal goal, std::size_t width) {
    while (expand(points_of(distinct(ranking(goal), width)))) {
    }
  }

  void descend_for_speed() {
    constexpr std::size_t width = 2;
    for (const Goal goal : {Goal::fastest, Goal::safest}) {
      do {
        descend(goal, width);
      } while (expand_in_pairs(ranking(goal).front()->first));
    }
  }

  /// Goes on from the best holders of other values, which may lie on the slopes of other valleys.
  bool explore() {
    constexpr std::size_t width = 2;
    std::vector<Point> centres;
    for (const Goal goal : {Goal::fastest, Goal::safest}) {
      std::vector<Point> points = points_of(best_of_each_value(ranking(goal), space_));
      std::erase_if(points, [&](const Point& point) { return expanded_.contains(point); });
      points.resize(std::min(points.size(), width));
      centres.insert(centres.end(), points.begin(), points.end());
    }
    return expand(centres);
  }

  const Space& space_;
  const Standards& standards_;
  Evaluator& evaluator_;
  const Crew& crew_;
  std::size_t budget_ = 0;  ///< Candidates after which it explores no further.
  std::set<Point> expanded_;
  std::set<Point> paired_;
};

}  // namespace

std::vector<Point> points_along(const Space& space, const Point& point, const Choices& choices, int axis) {
  std::vector<Point> points;
  Point other = point;
  for (const std::uint16_t value : choices[axis]) {
    other[axis] = value;
    if (auto settled = space.settled(other); settled && *settled != point) points.push_back(std::move(*settled));
  }
  return points;
}

void search_exhaustively(const Space& space, const Standards& standards, Evaluator& evaluator, const Crew& crew) {
  constexpr double most_points = 5e6;
  constexpr std::size_t batch_size = 2048;
  if (space.size() > most_points) {
    throw InputError({"--exhaustive"},
                     fmt::format("there are {:.2g} combinations, too many to try; narrow them to {:.0g} "
                                 "with --freeze KEY or --over KEY=V1,V2, or leave the flag out",
                                 space.size(), most_points));
  }
  const TimeLimit if_it_fits = [&](std::int64_t bytes) { return bytes <= standards.memory_bytes() ? no_limit : 0; };
  for_each_batch(space, axes_reaching(space, Reach::optimizer), batch_size, crew,
                 [&](const std::vector<Point>& batch) { evaluator.evaluate(batch, if_it_fits); });
}

void search_by_descent(const Space& space, const Standards& standards, Evaluator& evaluator, const Crew& crew) {
  Descent(space, standards, evaluator, crew).run();
}

}  // namespace stepcast
