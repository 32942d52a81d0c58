#include "sim/cost/collective_fit.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "sim/base/text.hpp"
#include "sim/base/units.hpp"
#include "sim/cost/collective_cost.hpp"
#include "sim/cost/least_squares.hpp"

namespace stepcast {
namespace {

/// Training sends large messages, so the rows below 1 MiB together count for less than those above.
constexpr double small_rows_weight = 0.4;
/// Errors beyond this count linearly, so that a noisy row pulls no harder than any other.
constexpr double outlier_error = 0.03;
/// No constant moves further than this factor from its start.
constexpr double widest_move = 20;

/// A latency may be several times its start, but a link's payload share is known to within a few tenths.
double stiffness_of(const NcclConstant& constant) {
  return constant.is_fraction() ? 5 : constant.key.ends_with("per_second") ? 1.5 : 1;
}

/// Otherwise the GPU's constants would soak up the network's errors. Only trees run on no single node.
bool needs_local_evidence(const NcclConstant& constant) {
  return constant.owner == ConstantOwner::gpu && constant.field != &NcclConstants::tree_channel_gbytes_per_second;
}

bool is_large(const MeasuredTime& row) { return row.bytes >= mebibyte; }

std::optional<double> median(std::vector<double> values) {
  if (values.empty()) return std::nullopt;
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

void add_residuals(const Benchmark& benchmark, std::vector<double>& residuals) {
  const auto large = static_cast<double>(std::ranges::count_if(benchmark.rows, is_large));
  const double small = static_cast<double>(benchmark.rows.size()) - large;
  const std::vector<double> predicted = predict_us(benchmark);
  for (std::size_t index = 0; index < predicted.size(); ++index) {
    const MeasuredTime& row = benchmark.rows[index];
    const double weight = benchmark.weight * (is_large(row) ? 1 / large : small_rows_weight / small);
    const double error = std::log(predicted[index] / row.time_us);
    residuals.push_back(std::copysign(std::sqrt(weight * (std::hypot(error, outlier_error) - outlier_error)), error));
  }
}

/// Benchmarks whose constants are being varied.
class Trial {
 public:
  explicit Trial(std::span<const Benchmark> benchmarks) : benchmarks_(benchmarks.begin(), benchmarks.end()) {}

  void set(const NcclConstant& constant, double value) {
    for (Benchmark& benchmark : benchmarks_) benchmark.spec.nccl.*constant.field = value;
  }

  std::vector<double> residuals() const {
    std::vector<double> found;
    for (const Benchmark& benchmark : benchmarks_) add_residuals(benchmark, found);
    return found;
  }

  /// Whether some row notices when the constant is halved or doubled.
  bool depends_on(const NcclConstant& constant, double value) {
    set(constant, value / 2);
    const std::vector<double> below = residuals();
    set(constant, std::min(2 * value, constant.most()));
    const bool noticed = residuals() != below;
    set(constant, value);
    return noticed;
  }

 private:
  std::vector<Benchmark> benchmarks_;
};

}  // namespace

bool crosses_network(const Benchmark& benchmark) {
  const Cluster cluster(benchmark.spec, benchmark.choice);
  return cluster.nodes() > benchmark.spec.nvlink.domain_nodes;
}

std::vector<double> predict_us(const Benchmark& benchmark) {
  const Cluster cluster(benchmark.spec, benchmark.choice);
  const CommunicatorCost cost(cluster, {0, cluster.ranks(), 1}, benchmark.env);
  std::vector<double> times;
  times.reserve(benchmark.rows.size());
  for (const MeasuredTime& row : benchmark.rows) times.push_back(cost.price({benchmark.op, row.bytes}).seconds() * 1e6);
  return times;
}

BenchmarkErrors errors_of(const Benchmark& benchmark) {
  const std::vector<double> predicted = predict_us(benchmark);
  std::vector<double> large;
  std::vector<double> small;
  for (std::size_t index = 0; index < predicted.size(); ++index) {
    const MeasuredTime& row = benchmark.rows[index];
    (is_large(row) ? large : small).push_back(std::abs(predicted[index] / row.time_us - 1));
  }
  return {median(large), median(small)};
}

NcclConstants fit_constants(std::span<const Benchmark> benchmarks, const ConstantFit& fit) {
  NcclConstants constants = benchmarks.front().spec.nccl;
  Trial trial(benchmarks);
  std::vector<Benchmark> local;
  std::ranges::remove_copy_if(benchmarks, std::back_inserter(local), crosses_network);
  Trial local_trial(local);
  std::vector<NcclConstant> varied;
  std::vector<Unknown> unknowns;  // The logarithm of each constant over its start.
  for (const NcclConstant& constant : nccl_constants()) {
    const double start = constants.*constant.field;
    if (fit.only && constant.owner != *fit.only) continue;
    if (!(needs_local_evidence(constant) ? local_trial : trial).depends_on(constant, start)) continue;
    varied.push_back(constant);
    unknowns.push_back({0, -std::log(widest_move), std::log(std::min(widest_move, constant.most() / start))});
  }
  const auto residuals = [&](std::span<const double> moves) {
    for (std::size_t index = 0; index < varied.size(); ++index) {
      trial.set(varied[index], constants.*varied[index].field * std::exp(moves[index]));
    }
    std::vector<double> found = trial.residuals();
    for (std::size_t index = 0; index < varied.size(); ++index) {
      found.push_back(std::sqrt(fit.reluctance) * stiffness_of(varied[index]) * moves[index]);
    }
    return found;
  };
  const FitResult result = least_squares(unknowns, residuals, {.max_iterations = 40, .tolerance = 2e-4});
  for (std::size_t index = 0; index < varied.size(); ++index) {
    double& value = constants.*varied[index].field;
    value = *parse_number(fmt::format("{:.3g}", std::max(least_constant, value * std::exp(result.values[index]))));
  }
  return constants;
}

}  // namespace stepcast
