#include "sim/model/parts/parts.hpp"

namespace stepcast {
namespace {

/// Softmax, top-k, the balancing loss, a histogram and a sort: small kernels over each token's scores.
constexpr int routing_launches = 16;

class ExpertsPart : public LayerPart {
 public:
  ExpertsPart(TensorList& tensors, int width) : LayerPart(tensors) {
    router_ = make_linear(tensors, {.name = "router",
                                    .gemms = {"router", "router input gradient", "router weight gradient"},
                                    .split = TensorSplit::tokens,
                                    .tokens = sizes_.own_tokens,
                                    .inputs = sizes_.hidden,
                                    .outputs = job_.model.experts,
                                    .role = TensorRole::router,
                                    .is_main = false});
    mlps_ = (*mlp_part(width, /*routed=*/true))(tensors);
  }

  void forward(PassWriter& out) const override {
    router_->forward(out);
    write_routing(out, "route");
    out.wait_for_device("read token counts");
    dispatch(out);
    mlps_->forward(out);
    collect(out);
  }

  /// The backward pass of `dispatch` is `collect`, and the other way round.
  void backward(PassWriter& out) const override {
    dispatch(out);
    mlps_->backward(out);
    collect(out);
    write_routing(out, "route gradient");
    router_->backward(out);
  }

  /// The router keeps its input, and the weighted sum the experts' outputs.
  Activations activations() const override {
    return {sizes_.own_bytes() * (1 + topk_) + mlps_->activations().kept_bytes};
  }

  double flops_per_token() const override { return topk_ * mlps_->flops_per_token(); }

 private:
  void write_routing(PassWriter& out, std::string_view name) const {
    const std::int64_t score_bytes = sizes_.own_tokens * job_.model.experts * bytes_of(DType::fp32);
    out.elementwise(name, 2 * score_bytes * routing_launches, routing_launches);
  }

  /// Copies rows into the experts' order.
  void write_permutation(PassWriter& out, std::int64_t rows) const {
    out.elementwise("permute tokens", 2 * rows * sizes_.hidden * sizes_.width);
  }

  /// Sums `rows` weighted rows into `tokens`. Unfused, they are scattered into zeros and scaled first.
  void write_weighted_sum(PassWriter& out, std::int64_t rows, std::int64_t tokens) const {
    const bool fused = kernels_.fused_routing;
    out.elementwise("combine tokens", ((fused ? 1 : 6) * rows + tokens) * sizes_.hidden * sizes_.width, fused ? 1 : 4);
  }

  void move_rows(PassWriter& out, std::string_view name, Group group, CollectiveOp op, std::int64_t rows) const {
    out.communicate({name, group, op, sizes_.type, rows * sizes_.hidden});
  }

  /// The all-gather dispatcher shows every token to every rank of the tensor and expert groups. Context ranks lie
  /// between the two groups, so with them the exchange takes a step in each.
  void write_shared_tokens(PassWriter& out, std::string_view name, CollectiveOp op) const {
    const bool two_steps = job_.parallel.cp > 1;
    const bool gathers = op == CollectiveOp::all_gather;
    if (two_steps && gathers) move_rows(out, name, Group::expert, op, ep_ * sizes_.own_tokens);
    move_rows(out, name, two_steps ? Group::tensor : Group::tensor_and_expert, op, ep_ * sizes_.tokens);
    if (two_steps && !gathers) move_rows(out, name, Group::expert, op, ep_ * sizes_.own_tokens);
  }

  /// Tokens arrive sorted by sender, and the GEMMs need them sorted by expert.
  void write_regrouping(PassWriter& out) const {
    if (ep_ > 1 && job_.model.experts > ep_) write_permutation(out, topk_ * sizes_.tokens);
  }

  void dispatch(PassWriter& out) const {
    if (job_.parallel.moe_dispatcher == MoeDispatcher::allgather) {
      write_shared_tokens(out, "dispatch tokens", CollectiveOp::all_gather);
      write_permutation(out, topk_ * sizes_.tokens);
      return;
    }
    move_rows(out, "split by columns", Group::tensor, CollectiveOp::alltoall, sizes_.own_tokens);
    write_permutation(out, topk_ * sizes_.own_tokens);
    move_rows(out, "dispatch tokens", Group::expert, CollectiveOp::alltoall, topk_ * sizes_.own_tokens);
    move_rows(out, "gather columns", Group::tensor, CollectiveOp::all_gather, topk_ * sizes_.tokens);
    write_regrouping(out);
  }

  void collect(PassWriter& out) const {
    if (job_.parallel.moe_dispatcher == MoeDispatcher::allgather) {
      write_weighted_sum(out, topk_ * sizes_.tokens, ep_ * sizes_.tokens);
      write_shared_tokens(out, "collect tokens", CollectiveOp::reduce_scatter);
      return;
    }
    write_regrouping(out);
    move_rows(out, "sum partial results", Group::tensor, CollectiveOp::reduce_scatter, topk_ * sizes_.tokens);
    move_rows(out, "collect tokens", Group::expert, CollectiveOp::alltoall, topk_ * sizes_.own_tokens);
    write_weighted_sum(out, topk_ * sizes_.own_tokens, sizes_.own_tokens);
    move_rows(out, "split by tokens", Group::tensor, CollectiveOp::alltoall, sizes_.own_tokens);
  }

  int topk_ = job_.model.topk;
  int ep_ = job_.parallel.ep;
  PartPointer router_;
  PartPointer mlps_;
};

}  // namespace

PartMaker experts_part(int width) { return part_maker<ExpertsPart>(width); }

}  // namespace stepcast
