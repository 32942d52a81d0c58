#include "sim/optimizers/sparse/sparse.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "sim/base/units.hpp"
#include "sim/plan/sparse/layout.hpp"
#include "sim/plan/sparse/traffic.hpp"

namespace stepcast {
namespace {

/// The last integer up to which fp32 holds every one.
constexpr std::int64_t largest_float_index = std::int64_t{1} << 24;

void note_traffic(ProgramBuilder& builder, const SparseLayout& layout) {
  const SparseTraffic traffic = sparse_traffic(builder.program());
  if (layout.options.diagnostics || traffic.mean_bytes <= traffic.dense_bytes / 2) return;
  const bool above_fp32 = traffic.mean_bytes > traffic.dense_bytes;
  const double dense = above_fp32 ? traffic.dense_bytes : traffic.dense_bytes / 2;
  builder.warn(fmt::format(
      "at density {} on {} ranks, {} brings each rank {} a step, more than the {} of a dense all-reduce in {}; lower "
      "optimizer.density{}",
      layout.options.density, layout.ranks, layout.scheme().name, format_bytes(std::llround(traffic.mean_bytes)),
      format_bytes(std::llround(dense)), above_fp32 ? "fp32" : "16 bits",
      layout.scheme().trims && layout.scheme().pattern != SparsePattern::gather
          ? ""
          : ", or use oktopk or gtopk, whose traffic does not grow with the ranks"));
}

void note_assumptions(ProgramBuilder& builder, const SparseLayout& layout) {
  const SchemeTraits& scheme = layout.scheme();
  builder.warn(
      "convergence is not predicted: a sparse run may need more steps than a dense one to reach the same loss");
  if (scheme.keeps_threshold()) {
    builder.warn(fmt::format(
        "{} is priced once its residuals have settled; until then, for hundreds of steps, its reused thresholds send "
        "many times more",
        scheme.name));
  }
  if (builder.program().variants.front().until != for_ever) {
    builder.assume("the step is one after the warm-up and the density schedule");
  }
  if (scheme.has_runtime_counts()) {
    builder.assume(
        fmt::format("gradients are Gaussian noise, with optimizer.selection_overlap={} and optimizer.region_skew={}",
                    layout.options.selection_overlap, layout.options.region_skew));
  }
}

void note_upstream_defects(ProgramBuilder& builder, const SparseLayout& layout) {
  using enum SparseScheme;
  const SparseOptions& options = layout.options;
  const SparseScheme scheme = options.effective_scheme();
  const std::int64_t ranks = layout.ranks;
  const std::int64_t largest = std::ranges::max(layout.groups, {}, &SparseGroup::elements).elements;
  const auto defect = [&](bool met, std::string_view id, std::string_view what) {
    if (met) builder.upstream_defect(id, fmt::format("Ok-Topk's {} {}", name_of(scheme), what));
  };
  const std::int64_t float_indices = scheme == gaussiank_concat || scheme == gaussiank_sa ? largest
                                     : scheme == topk_sa || scheme == oktopk              ? largest / ranks
                                                                                          : 0;
  defect(float_indices > largest_float_index + 1, "sparse-float-indices",
         "sends indices as float32, which moves those above 16,777,216; lower optimizer.merge_elements");
  defect(scheme == gtopk && !std::has_single_bit(static_cast<std::uint64_t>(ranks)), "sparse-tree-partner",
         "fails unless the number of ranks is a power of two");
  defect(scheme == gtopk && ranks > 2, "sparse-tree-clearing",
         "loses a gradient that the tree drops if its index survives through another branch");
  defect(scheme == topk_sa, "sparse-kth-entry", "clears its k-th entry without sending it");
  defect(scheme == topk_a_opt, "sparse-reuse-fails", "fails on its first step that reuses a threshold");
  defect(scheme == gaussiank_sa, "sparse-selector-fails", "fails on its first sparse step");
  defect(scheme == oktopk && (ranks - 1) * largest >= std::int64_t{1} << 31, "sparse-boundary-overflow",
         "sums the regions' bounds in int32, which overflows here; lower optimizer.merge_elements");
  defect(scheme == oktopk && ranks == 1, "sparse-one-rank", "fails on one rank");
  defect(scheme == oktopk && options.warmup_steps % builder.program().variant_at(0).period != 0, "sparse-first-step",
         "has no thresholds or regions after a warm-up that is not a multiple of its periods");
  std::vector<double> densities = options.density_schedule;
  densities.push_back(options.density);
  defect(scheme == topk_a && std::ranges::max(densities) > densities.front(), "sparse-rising-density",
         "overruns its buffers when the density rises");
}

}  // namespace

void add_sparse_notes(ProgramBuilder& builder) {
  const SparseLayout& layout = *builder.program().sparse;
  if (layout.scheme().selector == SparseSelector::none) return;
  note_assumptions(builder, layout);
  note_traffic(builder, layout);
  if (builder.job().training.software == Software::ok_topk) note_upstream_defects(builder, layout);
}

}  // namespace stepcast
