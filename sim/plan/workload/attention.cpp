#include "sim/plan/workload/linear.hpp"
#include "sim/plan/workload/sublayers.hpp"

namespace stepcast {
namespace {

std::int64_t whole_qkv_columns(const Model& model) {
  return std::int64_t{model.heads + 2 * model.kv_heads} * model.head_dim;
}

/// With more ranks than key-value heads, each gathers the projection's whole output and picks its own heads.
void share_kv_heads(BlockWriter& out, std::string_view name, CollectiveOp op) {
  const Job& job = out.job();
  if (job.parallel.tp <= job.model.kv_heads) return;
  out.communicate({name, Group::tensor, op, out.sizes().type, out.sizes().tokens * whole_qkv_columns(job.model)});
}

Linear qkv_linear(const BlockWriter& out) {
  const Sizes& sizes = out.sizes();
  return {.names = {"qkv", "qkv input gradient", "qkv weight gradient"},
          .module = Module::qkv,
          .split = LinearSplit::outputs,
          .tokens = sizes.tokens,
          .inputs = sizes.hidden,
          .outputs = whole_qkv_columns(out.job().model) / out.job().parallel.tp,
          .bias = out.job().model.qkv_bias};
}

Linear projection_linear(const BlockWriter& out) {
  const Sizes& sizes = out.sizes();
  return {.names = {"projection", "projection input gradient", "projection weight gradient"},
          .module = Module::projection,
          .split = LinearSplit::inputs,
          .tokens = sizes.tokens,
          .inputs = sizes.query_columns,
          .outputs = sizes.hidden,
          .bias = out.job().model.bias};
}

std::int64_t query_bytes(const Sizes& sizes) { return sizes.tokens * sizes.query_columns * sizes.width; }
std::int64_t key_bytes(const Sizes& sizes) { return sizes.tokens * sizes.key_columns * sizes.width; }

/// Attention as batched GEMMs around a softmax, with every score in memory.
void write_unfused(BlockWriter& out, const Attention& shape) {
  const Sizes& sizes = out.sizes();
  const std::int64_t batch = std::int64_t{shape.batch} * shape.heads;
  const auto product = [&](std::string_view name, std::int64_t m, std::int64_t n, std::int64_t k) {
    out.kernel(name, Gemm{.m = m, .n = n, .k = k, .batch = batch, .input = shape.type, .output = shape.type});
  };
  const std::int64_t scores = batch * shape.queries * shape.keys;
  const std::int64_t bytes = scores * sizes.width;
  const bool fused_softmax = out.kernels().fused_softmax;
  const std::int64_t softmax_reads = fused_softmax && shape.causal ? bytes / 2 : bytes;
  const std::int64_t scale_and_mask = fused_softmax ? 0 : 4 * bytes;
  const std::int64_t dropout = sizes.dropout ? 2 * bytes + scores : 0;

  if (!shape.backward) {
    product("attention scores", shape.queries, shape.keys, shape.head_dim);
    out.elementwise("scale and mask", scale_and_mask, 2);
    out.row_wise("softmax", softmax_reads + bytes);
    out.elementwise("attention dropout", dropout);
    product("attention context", shape.queries, shape.head_dim, shape.keys);
    out.elementwise("merge heads", 2 * query_bytes(sizes));
    return;
  }
  product("value gradient", shape.keys, shape.head_dim, shape.queries);
  product("probability gradient", shape.queries, shape.keys, shape.head_dim);
  out.elementwise("attention dropout gradient", dropout);
  out.row_wise("softmax gradient", 2 * softmax_reads + bytes);
  out.elementwise("scale and mask gradient", scale_and_mask, 2);
  product("query gradient", shape.queries, shape.head_dim, shape.keys);
  product("key gradient", shape.keys, shape.head_dim, shape.queries);
  out.elementwise("scale gradients", 4 * query_bytes(sizes), 2);
}

/// This rank's queries against the keys that it holds after `hops` steps of the context ring. Under a causal mask
/// each rank has an early and a late piece of the sequence, so half of every other rank's keys count.
void write_against_keys(BlockWriter& out, int hops, bool backward) {
  const Job& job = out.job();
  const Sizes& sizes = out.sizes();
  const int sequence = static_cast<int>(sizes.sequence);
  const Attention shape{.batch = job.batch.micro,
                        .heads = static_cast<int>(sizes.heads),
                        .kv_heads = static_cast<int>(sizes.kv_heads),
                        .queries = sequence,
                        .keys = job.model.causal && hops > 0 ? sequence / 2 : sequence,
                        .head_dim = job.model.head_dim,
                        .type = sizes.type,
                        .causal = job.model.causal && hops == 0,
                        .backward = backward};
  if (job.training.flash_attention) {
    out.kernel(backward ? "attention gradient" : "attention", shape);
  } else {
    write_unfused(out, shape);
  }
}

Traffic ring_traffic(const Sizes& sizes, std::string_view name, int key_value_pairs) {
  return {name, Group::context, CollectiveOp::sendrecv, sizes.type,
          2 * sizes.tokens * sizes.key_columns * key_value_pairs};
}

void write_core_forward(BlockWriter& out) {
  const Sizes& sizes = out.sizes();
  const int ring = out.job().parallel.cp;
  if (ring > 1) out.elementwise("pack keys and values", 4 * key_bytes(sizes));
  for (int hops = 0; hops < ring; ++hops) {
    const bool passes_on = hops + 1 < ring;
    if (passes_on) out.start(ring_traffic(sizes, "pass keys and values", 1));
    write_against_keys(out, hops, false);
    if (passes_on) out.join(Group::context);
  }
  // Each partial output is rescaled by its share of the softmax and added to the sum.
  if (ring > 1) out.elementwise("merge partial outputs", (1 + 3 * ring) * query_bytes(sizes), 4 * ring);
}

/// The keys and values go round again, and their gradients follow one step behind.
void write_core_backward(BlockWriter& out) {
  const Sizes& sizes = out.sizes();
  const int ring = out.job().parallel.cp;
  if (ring == 1) {
    write_against_keys(out, 0, true);
    return;
  }
  for (int step = 0; step < ring; ++step) {
    const int pairs = step == 0 || step == ring - 1 ? 1 : 2;
    out.start(ring_traffic(sizes, "pass keys, values and gradients", pairs));
    write_against_keys(out, ring - 1 - step, true);
    out.join(Group::context);
    out.elementwise("sum partial gradients", 3 * (query_bytes(sizes) + 2 * key_bytes(sizes)), 4);
  }
}

/// Unfused, the rotation is two products, a negated half, a concatenation and a sum.
void write_rope(BlockWriter& out) {
  if (out.job().model.positions != Positions::rope) return;
  const std::int64_t bytes = query_bytes(out.sizes()) + key_bytes(out.sizes());
  if (out.kernels().fused_rope) {
    out.elementwise("rotary positions", 2 * bytes, 2);
  } else {
    out.elementwise("rotary positions", 10 * bytes, 10);
  }
}

}  // namespace

void write_attention_forward(BlockWriter& out) {
  const Sizes& sizes = out.sizes();
  write_linear_forward(out, qkv_linear(out));
  share_kv_heads(out, "gather qkv", CollectiveOp::all_gather);
  if (out.job().model.qk_norm) {
    out.use(Module::qk_norm);
    out.row_wise("query and key norms", 2 * (query_bytes(sizes) + key_bytes(sizes)), 2);
  }
  write_rope(out);
  write_core_forward(out);
  write_linear_forward(out, projection_linear(out));
}

void write_attention_backward(BlockWriter& out) {
  const Sizes& sizes = out.sizes();
  write_linear_backward(out, projection_linear(out));
  out.gradients_ready(Module::projection);
  if (out.job().training.recompute == Recompute::selective) {
    out.set_purpose(Purpose::recompute);
    write_core_forward(out);
    out.set_purpose(Purpose::backward);
  }
  write_core_backward(out);
  write_rope(out);
  if (out.job().model.qk_norm) {
    out.use(Module::qk_norm);
    out.row_wise("query and key norm gradients", 3 * (query_bytes(sizes) + key_bytes(sizes)), 4);
    out.gradients_ready(Module::qk_norm);
  }
  if (!out.kernels().fused_layer)
    out.elementwise("join qkv gradients", 2 * sizes.tokens * sizes.qkv_columns() * sizes.width);
  share_kv_heads(out, "scatter qkv gradients", CollectiveOp::reduce_scatter);
  write_linear_backward(out, qkv_linear(out));
  out.gradients_ready(Module::qkv);
}

}  // namespace stepcast
