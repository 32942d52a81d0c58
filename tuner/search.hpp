#pragma once

#include "tuner/evaluator.hpp"
#include "tuner/standards.hpp"

namespace stepcast {

// Both leave what they find in the evaluator. They work in rounds, each chosen from the finished ones alone, so the
// number of threads changes nothing.

/// Simulates every valid candidate that fits. Too many to finish is an InputError.
void search_exhaustively(const Space& space, const Standards& standards, Evaluator& evaluator, const Crew& crew);

/// Descends from the user's settings and from seeded random ones. A candidate is spared its simulation where a lower
/// bound shows that a safe one with no more memory is clearly faster.
void search_by_descent(const Space& space, const Standards& standards, Evaluator& evaluator, const Crew& crew);

/// The settled points that differ from `point` by another of its `choices` on one axis.
std::vector<Point> points_along(const Space& space, const Point& point, const Choices& choices, int axis);

}  // namespace stepcast
