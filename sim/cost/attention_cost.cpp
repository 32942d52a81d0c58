#include <algorithm>
#include <cmath>

#include "sim/cost/kernel_cost.hpp"

namespace stepcast {
namespace {

/// A thread block owns this many queries, or keys in the backward pass, and walks along the other side.
constexpr double block_rows = 128;

double tensor_bytes(const Attention& attention, int heads, int tokens) {
  return static_cast<double>(attention.batch) * heads * tokens * attention.head_dim * bytes_of(attention.type);
}

/// Forward reads Q, K and V and writes O. Backward reads Q, K, V and dO, writes dK and dV, and adds to dQ in fp32.
double main_kernel_bytes(const Attention& attention) {
  const double key_bytes = tensor_bytes(attention, attention.kv_heads, attention.keys);
  const double query_bytes = tensor_bytes(attention, attention.heads, attention.queries);
  return attention.backward ? 6 * query_bytes + 4 * key_bytes : 2 * query_bytes + 2 * key_bytes;
}

/// Before backward's main kernel, one reads O and dO and clears an fp32 dQ. After it, another converts dQ.
double side_kernel_bytes(const Attention& attention) {
  return attention.backward ? 7 * tensor_bytes(attention, attention.heads, attention.queries) : 0;
}

/// The keys that a block visits on average. A causal mask skips the blocks above the diagonal.
double mean_keys(const Attention& attention) {
  const double keys = attention.keys;
  if (!attention.causal) return keys;
  return std::min(keys, keys - std::min<double>(attention.queries, keys) / 2 + block_rows / 2);
}

}  // namespace

double KernelCost::attention_efficiency(bool backward) const {
  double efficiency = library_.attention * (backward ? reach_.attention_backward : reach_.attention_forward);
  // Before Hopper, FlashAttention-2 is the best kernel.
  if (attention_kernel_ != AttentionKernel::cudnn && gpu_.generation >= GpuGeneration::hopper)
    efficiency *= backward ? shape_.flash2_backward : shape_.flash2_forward;
  if (attention_kernel_ == AttentionKernel::triton)
    efficiency *= backward ? shape_.triton_backward : shape_.triton_forward;
  return efficiency;
}

KernelPrice KernelCost::price_of(const Attention& attention) const {
  const bool backward = attention.backward;
  const int launches = backward ? 3 : 1;
  const double products = backward ? 5 : 2;
  const double setup_keys = backward ? shape_.attention_backward_keys : shape_.attention_forward_keys;
  // PyTorch's kernel for fp32 keeps its accuracy with three TF32 products for each, whatever `training.tf32` says.
  const double peak = attention.type == DType::fp32
                          ? std::max(peak_flops(DType::fp32, true) / 3, peak_flops(DType::fp32, false))
                          : peak_flops(attention.type, false);
  const double sm_flops = peak * attention_efficiency(backward) / gpu_.sm_count;
  const double depth = attention.head_dim + shape_.attention_softmax_depth * reach_.softmax_weight;
  const double key_seconds = 2 * products * block_rows * depth / sm_flops;
  const double blocks = std::ceil(attention.queries / block_rows) * attention.batch * attention.heads;
  const double longest_block = (attention.keys + setup_keys) * key_seconds;
  const double spread = blocks / gpu_.sm_count * (mean_keys(attention) + setup_keys) * key_seconds;
  const double arithmetic = std::max(spread + shape_.attention_tail_share * longest_block, longest_block);

  const double memory = main_kernel_bytes(attention) / copy_bytes_per_second_;
  const double side = side_kernel_bytes(attention) / copy_bytes_per_second_;
  const double seconds =
      launches * (shape_.kernel_gap_seconds + shape_.attention_ramp_seconds) + std::max(arithmetic, memory) + side;
  const double memory_share = (memory + side) / seconds;
  return {.seconds = seconds,
          .launches = launches,
          .memory_share = memory_share,
          .sm_share = interference_.attention_sm_share * spread / seconds,
          .traffic_weight = interference_.traffic_weight * memory_share};
}

}  // namespace stepcast
