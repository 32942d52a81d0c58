#include "sim/model/listed_work.hpp"

#include <algorithm>

namespace stepcast {
namespace {

using Kind = ListedKernel::Kind;

/// Groups with fewer channels than a tensor core's tile, as in a depthwise convolution, are computed directly.
constexpr std::int64_t narrowest_tile = 8;

Gemm product_of(const ListedKernel& kernel, const Training& training) {
  const DType type = kernel.type.value_or(training.model_type());
  const auto& sizes = kernel.sizes;
  return {sizes[0], sizes[1], sizes[2], sizes[3], type, type, /*accumulates=*/false, training.tf32};
}

Work convolution_of(const ListedKernel& kernel, const Training& training) {
  Gemm gemm = product_of(kernel, training);
  if (gemm.batch > 1 && std::min(gemm.m, gemm.n) < narrowest_tile) {
    return MemoryPass{.bytes = kernel.bytes, .pattern = AccessPattern::row_wise};
  }
  // Unlike cuBLAS, cuDNN uses TF32 by default.
  gemm.tf32 = true;
  // The executor's load is the plain product, unfolded input and all.
  if (training.software != Software::native) gemm.bytes = kernel.bytes;
  return gemm;
}

Attention attention_of(const ListedKernel& kernel, const Training& training) {
  const auto size = [&](int index) { return static_cast<int>(kernel.sizes[index]); };
  return {.batch = size(0),
          .heads = size(1),
          .kv_heads = size(2),
          .queries = size(3),
          .keys = size(4),
          .head_dim = size(5),
          .type = kernel.type.value_or(training.model_type()),
          .causal = kernel.causal,
          .backward = kernel.kind == Kind::attention_gradient};
}

}  // namespace

Work work_of(const ListedKernel& kernel, const Training& training) {
  switch (kernel.kind) {
    case Kind::gemm: return product_of(kernel, training);
    case Kind::convolution: return convolution_of(kernel, training);
    case Kind::attention:
    case Kind::attention_gradient: return attention_of(kernel, training);
    case Kind::reduction: return MemoryPass{.bytes = kernel.bytes, .pattern = AccessPattern::row_wise};
    case Kind::elementwise: break;
  }
  return MemoryPass{.bytes = kernel.bytes};
}

double model_flops_of(const ListedKernel& kernel) {
  const auto size = [&](int index) { return static_cast<double>(kernel.sizes[index]); };
  if (kernel.kind == Kind::gemm || kernel.kind == Kind::convolution) return 2 * size(0) * size(1) * size(2) * size(3);
  const double products = kernel.kind == Kind::attention ? 2 : kernel.kind == Kind::attention_gradient ? 4 : 0;
  return 2 * products * size(0) * size(1) * size(3) * size(4) * size(5);
}

}  // namespace stepcast
