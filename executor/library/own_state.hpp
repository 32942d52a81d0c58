#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "executor/state/host_copy.hpp"
#include "executor/state/load.hpp"
#include "executor/step/shard.hpp"

namespace stepcast::executor {

/// A rank's part of the optimizer's state, for a framework that keeps checkpoints of its own. The model's weights are
/// the framework's: nothing here changes them. The rank's streams must be idle.
class OwnState {
 public:
  /// Consecutive elements of a tensor, and a rank that has their state.
  struct Piece {
    int rank = 0;
    std::int64_t first = 0;
    std::int64_t elements = 0;
  };

  /// `weights` has each of the model's.
  OwnState(Rank& rank, std::vector<Array> weights);

  /// What each element has: "param" where the weight's type cannot hold it, "exp_avg", "exp_avg_sq", "residual".
  const std::vector<std::string>& fields() const { return fields_; }
  /// The ranks with which this one shares one copy of the state.
  RankGroup owners() const;
  /// Those of all the owners, which cover the tensor in order.
  std::vector<Piece> pieces(int tensor) const;

  // The values are those of this rank's pieces, end to end.
  void read(const std::string& field, int tensor, std::span<float> values);
  void write(const std::string& field, int tensor, std::span<const float> values);

  /// How many updates each tensor has had.
  std::vector<std::int64_t> update_counts() const;
  void set_update_counts(std::span<const std::int64_t> counts);

  /// Whether the optimizer has a copy of a weight besides the model's.
  bool copies_weights() const { return copies_weights_; }
  /// Wherever the master weight no longer rounds to the model's, the model's takes its place.
  void follow_weight(int tensor);

 private:
  template <class Value, class Visit>
  void for_own_pieces(int tensor, std::span<Value> values, const Visit& visit);
  bool is_weight(const void* array, int tensor, const kernels::Segment& shard) const;
  void store(int tensor, const kernels::Segment& shard, Field field, std::span<const float> values);

  Rank& rank_;
  std::vector<Array> weights_;
  std::vector<Home> homes_;
  std::vector<std::string> fields_;
  HostCopy copy_;
  bool copies_weights_ = false;
};

}  // namespace stepcast::executor
