#pragma once

#include <cstdint>

#include "sim/base/dtype.hpp"

namespace stepcast {

struct Job;

/// A transformer's dimensions as one rank sees them in one micro-batch.
struct Sizes {
  explicit Sizes(const Job& job);

  DType type;           ///< Of the activations.
  DType gemm_type;      ///< Of the inputs of the layers' GEMMs.
  DType residual_type;  ///< Of the residual stream, and so of what the stages exchange.
  std::int64_t width;   ///< Bytes of one activation.
  std::int64_t hidden;
  std::int64_t sequence;       ///< This context rank's part.
  std::int64_t tokens;         ///< Those that enter the GEMMs.
  std::int64_t own_tokens;     ///< Those in the residual stream, which sequence parallelism splits.
  std::int64_t scored_tokens;  ///< Those that reach the output layer.
  std::int64_t heads;
  std::int64_t kv_heads;
  std::int64_t query_columns;
  std::int64_t key_columns;  ///< The values have as many.
  std::int64_t ffn_columns;
  std::int64_t fc1_columns;  ///< Twice `ffn_columns` in a gated MLP.
  std::int64_t vocab;
  std::int64_t mlps;        ///< The local experts, or 1.
  std::int64_t mlp_tokens;  ///< Over all local experts, with balanced routing.
  bool dropout;
  bool autocast = false;  ///< No profile computes its norms on fp32 copies. Kept for callers that read it.

  std::int64_t qkv_columns() const { return query_columns + 2 * key_columns; }
  std::int64_t own_elements() const { return own_tokens * hidden; }
  std::int64_t own_bytes() const { return own_elements() * width; }
  std::int64_t residual_bytes() const { return own_elements() * bytes_of(residual_type); }
  /// What a norm reads and keeps.
  std::int64_t norm_input_bytes() const { return residual_bytes(); }
  std::int64_t norm_output_bytes() const { return own_bytes(); }
  std::int64_t mask_bytes() const { return dropout ? own_elements() : 0; }
};

}  // namespace stepcast
