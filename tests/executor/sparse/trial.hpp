#pragma once

#include <array>
#include <functional>
#include <string>
#include <string_view>

#include "executor/run/local_job.hpp"
#include "executor/step/runner.hpp"
#include "executor/step/sparse_memory.hpp"
#include "executor/validate/sparse_reference.hpp"
#include "sim/plan/sparse/layout.hpp"

namespace stepcast::testing {

using Vector = std::vector<float>;

inline constexpr std::array sparse_schemes{"topkA",     "topkA2",          "topkAopt",    "gtopk", "topkSA",
                                           "gaussiank", "gaussiankconcat", "gaussiankSA", "oktopk"};

/// A job over tensors of these sizes. `optimizer` and `training` are the insides of YAML mappings; there is no warm-up
/// unless the first says so.
executor::LocalJob sparse_job(const std::vector<std::int64_t>& sizes, int ranks, std::string_view optimizer,
                              std::string_view training = "precision: fp32");

/// One rank of a run, with all its tensors end to end as one vector.
class SparseRank {
 public:
  SparseRank(const Plan& plan, executor::Network& network, executor::Device& device);

  void step(const Vector& gradient);
  /// After a sparse step the sum over the ranks, and after a dense one their scaled mean.
  Vector output() const { return read(rank.program.sparse->output); }
  Vector residual() const;
  Vector weights() const;

  executor::Rank rank;
  executor::Runner runner;

 private:
  Vector read(const Range& flat) const;
};

/// Runs `work` for every rank at once. It throws if any does.
void on_sparse_ranks(const executor::LocalJob& local, const std::function<void(SparseRank&)>& work);

using GradientOf = std::function<Vector(int step, int rank)>;

struct StepResult {
  std::vector<Vector> outputs;  ///< Of each rank.
  std::vector<Vector> residuals;
  std::vector<Vector> weights;
  std::vector<executor::GroupOutcome> outcomes;  ///< Of rank 0.
  bool skipped = false;
};

std::vector<StepResult> run_sparse_steps(const executor::LocalJob& local, int steps, const GradientOf& gradient_of);

/// Multiples of 2^-10, so that their sums are exact.
Vector normal_gradient(int step, int rank, std::int64_t elements);

/// The length of what the steps from `first` on neither delivered nor left in a residual.
double lost_gradient(const std::vector<StepResult>& results, const GradientOf& gradient_of, std::int64_t first = 0);

/// The first way in which so many steps of a job with one group differ from the reference or lose gradient, if any.
std::string difference_from_reference(const executor::LocalJob& local, int steps, const GradientOf& gradient_of);

/// Every scheme against the reference, on any device: all ranks call it. Returns what this rank found wrong, if any.
std::string try_sparse(executor::Network& network, executor::Device& device, int elements);

}  // namespace stepcast::testing
