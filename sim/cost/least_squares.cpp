#include "sim/cost/least_squares.hpp"

// Otherwise uBLAS repeats each solution to check it, and throws where rounding makes the two differ.
#define BOOST_UBLAS_NDEBUG

#include <algorithm>
#include <boost/numeric/ublas/lu.hpp>
#include <cmath>
#include <stdexcept>
#include <utility>

namespace stepcast {
namespace {

namespace ublas = boost::numeric::ublas;

using Vector = std::vector<double>;
// Before Boost 1.75, uBLAS's own storage does not compile as C++20.
using Matrix = ublas::matrix<double, ublas::row_major, Vector>;
using Column = ublas::vector<double, Vector>;

double loss_of(const Vector& residuals, double threshold) {
  double loss = 0;
  for (const double residual : residuals) {
    const double size = std::abs(residual);
    loss += threshold > 0 && size > threshold ? threshold * (2 * size - threshold) : size * size;
  }
  return loss;
}

double scale_of(const Unknown& unknown) {
  return unknown.start != 0 ? std::abs(unknown.start) : std::min(1.0, unknown.upper - unknown.lower);
}

/// The residuals' slopes along one unknown, in units of its scale; zero where they cannot be had.
Vector slopes_along(std::size_t index, const Unknown& unknown, const FitResult& at, const Residuals& residuals,
                    double relative_step) {
  Vector slopes(at.residuals.size());
  Vector moved = at.values;
  const double value = at.values[index];
  const double step = relative_step * std::max(scale_of(unknown), std::abs(value));
  const bool upwards = unknown.upper - value >= std::min(step, value - unknown.lower);
  moved[index] = std::clamp(upwards ? value + step : value - step, unknown.lower, unknown.upper);
  if (moved[index] == value) return slopes;
  const Vector there = residuals(moved);
  if (!std::isfinite(loss_of(there, 0))) return slopes;
  for (std::size_t row = 0; row < slopes.size(); ++row) {
    slopes[row] = (there.at(row) - at.residuals[row]) / (moved[index] - value) * scale_of(unknown);
  }
  return slopes;
}

/// The Gauss-Newton system: curvature · step = descent.
struct NormalEquations {
  Matrix curvature;
  Column descent;
};

NormalEquations linearise(std::span<const Unknown> unknowns, const FitResult& at, const Residuals& residuals,
                          const FitOptions& options) {
  const double threshold = options.outlier_threshold;
  Column weights(at.residuals.size());
  std::ranges::transform(at.residuals, weights.data().begin(), [&](double residual) {
    return threshold > 0 ? threshold / std::max(std::abs(residual), threshold) : 1;
  });
  Matrix slopes(unknowns.size(), weights.size());
  Matrix weighted = slopes;
  for (std::size_t i = 0; i < unknowns.size(); ++i) {
    const Column along(slopes_along(i, unknowns[i], at, residuals, options.relative_step));
    const double descent = -inner_prod(element_prod(weights, along), Column(at.residuals));
    const bool presses_on_bound = descent > 0 ? at.values[i] >= unknowns[i].upper : at.values[i] <= unknowns[i].lower;
    if (presses_on_bound) continue;
    noalias(row(slopes, i)) = along;
    noalias(row(weighted, i)) = element_prod(weights, along);
  }
  return {prod(weighted, trans(slopes)), -prod(weighted, Column(at.residuals))};
}

/// The values after one step, within their bounds. Damping makes the matrix positive definite, so it needs no pivoting.
Vector after_step(std::span<const Unknown> unknowns, Vector values, NormalEquations system, double damping) {
  auto& [matrix, step] = system;
  double steepest = 0;
  for (std::size_t i = 0; i < values.size(); ++i) steepest = std::max(steepest, matrix(i, i));
  if (steepest == 0) return values;
  for (std::size_t i = 0; i < values.size(); ++i) matrix(i, i) += damping * std::max(matrix(i, i), 1e-6 * steepest);
  lu_factorize(matrix);
  inplace_solve(matrix, step, ublas::unit_lower_tag());
  inplace_solve(matrix, step, ublas::upper_tag());
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = std::clamp(values[i] + step[i] * scale_of(unknowns[i]), unknowns[i].lower, unknowns[i].upper);
  }
  return values;
}

}  // namespace

FitResult least_squares(std::span<const Unknown> unknowns, const Residuals& residuals, const FitOptions& options) {
  FitResult best;
  for (const Unknown& unknown : unknowns) {
    if (!(unknown.lower <= unknown.upper)) throw std::invalid_argument("a fit's bounds are reversed");
    best.values.push_back(std::clamp(unknown.start, unknown.lower, unknown.upper));
  }
  best.residuals = residuals(best.values);
  double loss = loss_of(best.residuals, options.outlier_threshold);
  if (!std::isfinite(loss)) throw std::invalid_argument("a fit's residuals are not finite at its start");

  constexpr double least_damping = 1e-9;
  constexpr double most_damping = 1e6;
  double damping = 1e-3;
  while (best.iterations < options.max_iterations) {
    ++best.iterations;
    const NormalEquations system = linearise(unknowns, best, residuals, options);
    const double loss_before = loss;
    while (damping < most_damping) {
      Vector values = after_step(unknowns, best.values, system, damping);
      Vector there = residuals(values);
      if (const double loss_there = loss_of(there, options.outlier_threshold); loss_there < loss) {
        best.values = std::move(values);
        best.residuals = std::move(there);
        loss = loss_there;
        damping = std::max(damping / 5, least_damping);
        break;
      }
      damping *= 8;
    }
    if (loss_before - loss <= options.tolerance * loss_before) break;
  }
  return best;
}

}  // namespace stepcast
