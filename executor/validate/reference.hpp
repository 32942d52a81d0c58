#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "executor/validate/reference_inputs.hpp"
#include "sim/job/descriptor.hpp"

namespace stepcast::executor {

/// Adam, LAMB and SGD in float64, on whole tensors, with no layout, no sharding and no communication. Of the plan it
/// reads only which rank holds which tensor, and which tensors a sparse scheme selects among. Weights and moments are
/// rounded to the types that the job keeps them in.
class Reference {
 public:
  /// What one or more ranks hold of a tensor.
  struct Part {
    struct Holder {
      int rank = 0;
      int tensor = 0;
    };

    Share share;
    const Tensor* tensor = nullptr;
    std::map<int, Holder> sources;  ///< One for each gradient that counts.
    // Empty unless the part is followed.
    std::vector<double> start;
    std::vector<double> weight;
    std::vector<double> exp_avg;
    std::vector<double> exp_avg_sq;
    /// Adam's first update is the gradient's sign. Where the ranks' noise cancels, a 16-bit sum's rounding decides it.
    std::vector<bool> turns_on_rounding;
  };

  /// Only so many of one rank's elements are followed, or its smallest tensor. The others enter the gradient norm
  /// with their expected value if the inputs have one, from which so many draws differ by far less than rounding does.
  struct Sample {
    int rank = 0;
    std::int64_t elements = 0;
  };

  /// The job and the plan must outlive it. A sparse scheme is always followed whole.
  Reference(const Job& job, const Plan& plan, ReferenceInputs inputs, std::optional<Sample> sample = std::nullopt);

  /// Returns the norm of the reduced gradient. If that is not finite, the step is skipped.
  double update(std::int64_t step);

  const std::vector<Part>& parts() const { return parts_; }
  const Part& part_of(int rank, int tensor) const { return parts_[number_of(rank, tensor)]; }
  std::int64_t followed_elements() const;

 private:
  using Values = std::vector<double>;

  /// The reduced gradient.
  struct Reduced {
    std::vector<Values> of_parts;  ///< Empty for one that is not followed.
    double squares = 0;            ///< Over all parts.
  };

  void list_parts();
  std::size_t number_of(int rank, int tensor) const;
  void follow(Part& part);
  void follow_sample(Sample sample);
  void start_sparse_groups();

  Values weighted_gradient(const Part& part, std::int64_t step, const Values& replica_factors) const;
  Reduced weighted_gradients(std::int64_t step, const Values& replica_factors) const;
  Reduced reduce_densely(std::int64_t step) const;
  Reduced reduce_sparsely(std::int64_t step);
  double clip_factor(double squares) const;
  void advance_moments(Part& part, Values& gradient) const;
  /// By the name of each whole tensor that has one.
  std::map<std::string, double> trust_ratios(const std::vector<Values>& changes) const;
  void apply_changes(const std::vector<Values>& changes);
  void update_by_sgd(Part& part, const Values& gradient) const;

  /// Parts that a sparse scheme selects among, end to end.
  struct Group {
    std::vector<std::size_t> parts;
    SparseReference scheme;
  };

  const Job& job_;
  OptimizerFacts facts_;
  const Plan& plan_;
  ReferenceInputs inputs_;
  std::vector<Part> parts_;
  std::map<std::pair<std::string, std::int64_t>, std::size_t> numbers_;  ///< By a share's name and offset.
  std::vector<Group> groups_;
  std::int64_t updates_;
};

}  // namespace stepcast::executor
