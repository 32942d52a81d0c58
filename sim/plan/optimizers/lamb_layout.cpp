#include "sim/plan/optimizers/lamb_layout.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <unordered_map>

#include "sim/base/errors.hpp"
#include "sim/base/text.hpp"
#include "sim/base/units.hpp"
#include "sim/plan/optimizers/storage.hpp"

namespace stepcast {
namespace {

constexpr std::int64_t parameter_alignment = 64;
constexpr std::int64_t shard_alignment = 256;

/// `registered` in the order that the user's names or registration numbers give.
std::vector<int> explicit_order(const ProgramBuilder& builder, const std::vector<int>& registered) {
  std::unordered_map<std::string_view, std::int64_t> numbers;
  for (int number = 0; number < std::ssize(registered); ++number) {
    numbers.emplace(builder.tensors()[registered[number]].name, number);
  }
  std::vector<int> order;
  std::vector<bool> listed(registered.size());
  for (const std::string& entry : builder.job().optimizer.lamb.param_order) {
    const auto named = numbers.find(entry);
    const std::int64_t number = named != numbers.end() ? named->second : parse_integer(entry).value_or(-1);
    if (number < 0 || number >= std::ssize(registered) || listed[number]) {
      throw InputError(
          fmt::format("optimizer.param_order lists \"{}\", which is no trained tensor or comes twice; "
                      "list each once, by name or by a number from 0 to {}",
                      entry, registered.size() - 1));
    }
    listed[number] = true;
    order.push_back(registered[number]);
  }
  if (const auto missing = std::find(listed.begin(), listed.end(), false); missing != listed.end()) {
    throw InputError(fmt::format("optimizer.param_order leaves out \"{}\"; list every trained tensor",
                                 builder.tensors()[registered[missing - listed.begin()]].name));
  }
  return order;
}

std::vector<int> flat_order(const ProgramBuilder& builder) {
  const LambOptions& options = builder.job().optimizer.lamb;
  std::vector<int> order = trained_tensors(builder);
  if (!options.set_param_views_to_flat_buffer) {
    std::ranges::reverse(order);
    return order;
  }
  sort_by_registration(builder, order);
  return options.param_order.empty() ? order : explicit_order(builder, order);
}

bool some_rank_owns_two_fragments_of_a_tensor(const ShardLayout& layout) {
  const std::int64_t shard = layout.pieces.front().size() / layout.owners.size;
  return std::ranges::any_of(layout.placements, [&](const Placement& placement) {
    return (placement.extent.end - 1) / shard - placement.extent.begin / shard >= layout.owners.size;
  });
}

}  // namespace

ShardLayout lamb_layout(ProgramBuilder& builder) {
  const LambOptions& options = builder.job().optimizer.lamb;
  const int group_size = options.dwu_group_size > 0 ? options.dwu_group_size : builder.replicas_per_node();
  if (options.dwu_group_size <= 0) {
    builder.assume(fmt::format(
        "optimizer.dwu_group_size is {}: the largest group that lies within a node and divides the data-parallel ranks",
        group_size));
  }
  ShardLayout layout{.owners = {group_size, builder.workload().replicas.stride}};
  std::int64_t end = 0;
  const std::vector<int> order = flat_order(builder);
  layout.placements.reserve(order.size());
  for (const int tensor : order) {
    const std::int64_t begin = round_up(end, parameter_alignment);
    end = begin + builder.tensors()[tensor].elements;
    layout.placements.push_back({tensor, {begin, end}});
  }
  const std::int64_t chunks = std::int64_t{options.dwu_num_blocks} * options.dwu_num_chunks;
  const std::int64_t chunk = round_up(end, shard_alignment * chunks * group_size) / chunks;
  for (std::int64_t index = 0; index < chunks; ++index) layout.pieces.push_back({index * chunk, (index + 1) * chunk});
  return layout;
}

void note_lamb_defects(ProgramBuilder& builder, const ShardLayout& layout) {
  if (builder.native()) return;
  const Job& job = builder.job();
  const LambOptions& options = job.optimizer.lamb;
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

}  // namespace stepcast
