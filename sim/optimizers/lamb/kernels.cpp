#include <algorithm>
#include <utility>

#include "sim/optimizers/lamb/lamb.hpp"
#include "sim/plan/builder/steps.hpp"
#include "sim/plan/builder/storage.hpp"

namespace stepcast {
namespace {

constexpr int tensor_norm_launches = 3;  ///< Two zero-fills and the final sums, around a norm of each tensor.

/// Apex keeps a rank's shard in buffers of its own. It sums one norm for each tensor, since it takes the weight's from
/// the whole model.
class ApexLambKernels final : public LambKernels {
 public:
  using LambKernels::LambKernels;

  void place_shards(Partition& partition) override {
    const auto local = [&](const Buffer& buffer) {
      return allocate_view(builder, partition.layout, Order::local, buffer);
    };
    const View reduced =
        local({"reduced gradients", MemoryItem::sync_buffers, builder.type_of(partition.reduced.buffer)});
    if (!full_ar()) partition.reduced = reduced;
    partition.outgoing =
        local({"outgoing weights", MemoryItem::sync_buffers, builder.type_of(partition.outgoing.buffer)});
    local({"updates", MemoryItem::optimizer_state});
  }

  void flatten(const Label& label, const Flatten& action, std::int64_t /*bytes*/) override {
    const ShardLayout& layout = partition_at(0).layout;
    MultiTensorLaunches launches(2);
    for (auto placement = layout.placements.begin() + layout.first_placement_after(action.extent.begin);
         placement != layout.placements.end() && placement->extent.begin < action.extent.end; ++placement) {
      launches.add(placement->extent.size());
    }
    builder.kernel(label, launches.pass(2 * gradient_width()), action);
  }

  void sum_squares(const Label& label, const ShardSquares& action) override {
    if (full_ar()) return TorchKernels(builder).sum_squares(label, action);
    const std::int64_t bytes = partition_at(0).layout.local_elements() * gradient_width();
    builder.kernel(label, MemoryPass{bytes, norm_extra_launches, AccessPattern::row_wise}, action);
  }

  Range moments(StreamId stream, const LambMoments& action) override {
    own_ = own_fragments(0);
    MultiTensorLaunches whole_tensors(1);
    MemoryPass stage_1 = over_fragments(own_, 5).pass(20 + gradient_width());
    for (const Fragment& fragment : own_) {
      const Tensor& tensor = builder.tensors()[partition_at(0).layout.placements[fragment.placement].tensor];
      whole_tensors.add(tensor.elements);
      if (tensor.weight_decay != 0) stage_1.bytes += 4 * fragment.elements;
    }
    builder.upstream_kernel({"weight norms", stream}, whole_tensors.pass(gradient_width(), tensor_norm_launches));
    builder.kernel({"LAMB moments", stream}, stage_1, action);
    builder.upstream_kernel({"update norms", stream}, over_fragments(own_, 1).pass(4, tensor_norm_launches));
    return action.norms.part(0, action.norms.elements / 2);
  }

  void apply(StreamId stream, const LambApply& action) override {
    const std::int64_t weight = builder.width_of(partition_at(0).outgoing.buffer);
    builder.kernel({"LAMB apply", stream}, over_fragments(own_, 3).pass(12 + weight), action);
  }

  void unpack(const Label& label, const Unpack& action) override {
    const ShardLayout& layout = partition_at(0).layout;
    // All ranks' fragments, counted without listing them: there can be a hundred thousand.
    MultiTensorLaunches launches(2);
    const std::int64_t shard = layout.pieces.front().size() / layout.owners.size;
    std::int64_t shard_end = shard;
    for (const Placement& placement : layout.placements) {
      for (std::int64_t begin = placement.extent.begin; begin < placement.extent.end;) {
        while (shard_end <= begin) shard_end += shard;
        const std::int64_t end = std::min(shard_end, placement.extent.end);
        launches.add(end - std::exchange(begin, end));
      }
    }
    builder.kernel(label, launches.pass(builder.width_of(action.from.buffer) + gradient_width()), action);
  }

  bool update_clips() const override { return false; }
  void note_defects() override;

 private:
  bool full_ar() const { return builder.job().optimizer.as<LambOptions>().full_ar; }
  std::int64_t gradient_width() const { return builder.width_of(partition_at(0).reduced.buffer); }

  std::vector<Fragment> own_;
};

bool some_rank_owns_two_fragments_of_a_tensor(const ShardLayout& layout) {
  const std::int64_t shard = layout.pieces.front().size() / layout.owners.size;
  return std::ranges::any_of(layout.placements, [&](const Placement& placement) {
    return (placement.extent.end - 1) / shard - placement.extent.begin / shard >= layout.owners.size;
  });
}

void ApexLambKernels::note_defects() {
  const ShardLayout& layout = partition_at(0).layout;
  const Job& job = builder.job();
  const LambOptions& options = job.optimizer.as<LambOptions>();
  const int group_size = layout.owners.size;
  const bool clip_before = !options.clip_after_ar;
  const bool aliased = options.set_param_views_to_flat_buffer;
  const auto note = [&](bool met, std::string_view id, const char* description) {
    if (met) builder.upstream_defect(id, description);
  };
  note(some_rank_owns_two_fragments_of_a_tensor(layout), "lamb-fragment-norms",
       "Apex's LAMB inflates the trust ratio of a tensor that has several fragments on one rank; fewer blocks and "
       "chunks avoid that");
  note(!job.optimizer.hyper.grad_averaging, "lamb-grad-averaging", "Apex's LAMB ignores grad_averaging=false");
  note(true, "lamb-learning-rate",
       "Apex's LAMB ignores the constructor's lr: the rate is 0 until you set its _lr field");
  note(clip_before && job.optimizer.hyper.max_grad_norm == 0, "lamb-clip-zero",
       "Apex's LAMB zeroes all gradients with clip_after_ar=false and max_grad_norm=0");
  note(clip_before && options.dwu_num_blocks > 1 && (options.overlap_reductions || !options.fused_norm),
       "lamb-clip-blocks",
       "Apex's LAMB clips by a partial or repeated norm with clip_after_ar=false and several blocks");
  note((layout.pieces.size() > 1 && group_size > 1 && clip_before != aliased) ||
           (clip_before && options.dwu_num_chunks > 1),
       "lamb-gather-order",
       "Apex's LAMB gathers the weights in the wrong order with these clipping and aliasing options, unless there is "
       "one block of one chunk");
  note(options.full_ar &&
           group_size != (options.dwu_num_ag_pg == 0 ? builder.workload().replicas.size : builder.replicas_per_node()),
       "lamb-full-ar-group",
       "Apex's LAMB gathers over the wrong ranks with full_ar, unless dwu_group_size is one node with dwu_num_ag_pg "
       "above 0, or all ranks with dwu_num_ag_pg=0");
  note(clip_before && !options.fused_norm, "lamb-half-norm",
       "Apex's LAMB takes the norm in fp16, where it can overflow, with clip_after_ar=false and no fused_norm");
  note(aliased && job.training.loss_scale > 1, "lamb-first-overflow",
       "Apex's LAMB zeroes aliased weights if the first step overflows");
  note(options.full_ar && !options.overlap_reductions, "lamb-first-step",
       "Apex's LAMB reduces the first step's gradients twice with full_ar and no overlap_reductions");
  note(layout.fragments(layout.whole(), group_size - 1).empty(), "lamb-empty-rank",
       "Apex's LAMB fails at set-up, since a rank owns only padding; use a smaller dwu_group_size");
  note(job.micro_batches() > 1, "lamb-first-accumulation",
       "Apex's LAMB fails at set-up if the first step accumulates several micro-batches");
}

}  // namespace

void LambKernels::place_shards(Partition& partition) {
  const bool aliased = builder.job().optimizer.as<LambOptions>().set_param_views_to_flat_buffer;
  if (aliased && builder.type_of(partition.reduced.buffer) == DType::fp32)
    partition.master_format = MasterFormat::absent;
}

Range LambKernels::moments(StreamId stream, const LambMoments& action) {
  const std::int64_t bytes = 20 + builder.width_of(partition_at(0).reduced.buffer);
  builder.kernel({"LAMB moments", stream}, MemoryPass{total_elements(own_fragments(0)) * bytes}, action);
  return action.norms;
}

void LambKernels::apply(StreamId stream, const LambApply& action) {
  // Both sums of a tensor that is not split grow by the same factor, which leaves its trust ratio as it is.
  sum_over_tensor_ranks(builder, stream, {"tensor norms"}, action.norms);
  const std::int64_t master = partition_at(0).master_format == MasterFormat::absent ? 0 : 4;
  const std::int64_t bytes = 12 + master + builder.width_of(partition_at(0).outgoing.buffer);
  builder.kernel({"LAMB apply", stream}, MemoryPass{total_elements(own_fragments(0)) * bytes}, action);
}

LambKernels& choose_lamb_kernels(ProgramBuilder& builder) {
  return builder.choose_kernels<ApexLambKernels, LambKernels>();
}

}  // namespace stepcast
