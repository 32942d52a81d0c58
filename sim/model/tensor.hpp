#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace stepcast {

enum class TensorRole { word_embedding, position_embedding, norm, bias, matrix, router, output_layer, other };

/// What the tensor-parallel ranks divide. With `none` and `tokens` each holds the whole tensor, and with `tokens` it
/// sees only its own ones under sequence parallelism.
enum class TensorSplit { none, outputs, inputs, tokens };

/// One rank's share of a parameter.
struct Tensor {
  std::string name;
  std::int64_t elements = 0;
  std::array<std::int64_t, 2> shape{};  ///< Outputs by inputs: the first dimension, and the product of the others.
  TensorSplit split = TensorSplit::none;
  TensorRole role = TensorRole::other;
  double weight_decay = 0;
  bool frozen = false;             ///< Keeps its weight, and has no gradient, state or traffic.
  bool fp8 = false;                ///< The weight is stored in FP8.
  bool expert = false;             ///< Its gradient reduces over the ranks that hold the same experts.
  bool sequence_parallel = false;  ///< Its gradient is summed over the tensor-parallel group first.
  bool tied_across_stages = false;
  /// 1 / the number of model-parallel ranks that hold these same values, so that a norm counts them once.
  double norm_weight = 1;
  int layer = -1;        ///< Counted within the stage, in forward order; -1 outside the layers.
  int chunk = 0;         ///< The virtual pipeline stage.
  int registration = 0;  ///< Its place in the framework's list of the stage's parameters.
};

}  // namespace stepcast
