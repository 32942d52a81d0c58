#include "executor/state/sparse_state.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "executor/state/host_copy.hpp"
#include "executor/step/fingerprint.hpp"
#include "sim/plan/sparse/layout.hpp"

namespace stepcast::executor {
namespace {

constexpr const char* settings_key = "sparse_settings";
/// A region's bound is stored as its quotient and its remainder by this, since fp32 cannot hold every index.
constexpr std::uint32_t bound_base = 1 << 16;

using Words = std::vector<std::uint32_t>;

bool has_residuals(const Program& program) { return program.sparse && program.sparse->residuals.exists(); }

std::string residual_name(int rank, const Tensor& tensor) {
  return fmt::format("residual/rank{}/{}", rank, tensor.name);
}
std::string thresholds_name(int rank) { return fmt::format("thresholds/rank{}", rank); }
constexpr const char* regions_name = "regions";

std::int64_t threshold_values(const SparseLayout& layout) { return std::ssize(layout.groups) * sparse_threshold_words; }
std::int64_t region_values(const SparseLayout& layout) { return layout.state.elements - 2 * threshold_values(layout); }

std::string settings_of(const SparseLayout& layout) {
  const SparseOptions& options = layout.options;
  std::string details = fmt::format("{} {}", options.warmup_steps, options.steps_per_epoch);
  for (const double density : options.density_schedule) details += fmt::format(" {}", density);
  for (const SparseGroup& group : layout.groups) details += fmt::format(",{}", group.elements);
  return fmt::format("{} {} {} {:016x}", layout.scheme().name, layout.ranks, options.density, hash_of(details));
}

bool thresholds_hold(const SparseLayout& layout, const TensorFile& file) {
  const auto stated = file.metadata().find(settings_key);
  return layout.state.exists() && stated != file.metadata().end() && stated->second == settings_of(layout);
}

Range half_of(const Range& twice, std::int64_t updates) {
  return twice.part(updates % 2 * (twice.elements / 2), twice.elements / 2);
}

/// The state's thresholds, or its regions' bounds, as the file has them.
std::vector<float> state_values(const Rank& rank, std::int64_t updates, bool bounds) {
  const SparseLayout& layout = *rank.program.sparse;
  Words words(layout.state.elements / 2);
  rank.device.download(std::as_writable_bytes(std::span(words)), rank.memory.address(half_of(layout.state, updates)));
  std::vector<float> values;
  for (std::int64_t at = 0; const std::uint32_t word : words) {
    const bool is_bound = at++ % layout.state_words_of_group() >= sparse_threshold_words;
    if (!bounds && !is_bound) values.push_back(std::bit_cast<float>(word));
    if (!bounds || !is_bound) continue;
    for (const std::uint32_t part : {word / bound_base, word % bound_base}) values.push_back(static_cast<float>(part));
  }
  return values;
}

/// Kernels index by the bounds, so a file that was edited must not get any that leave the group.
std::vector<std::uint32_t> read_bounds(const TensorFile& file, std::span<const float> values, std::int64_t elements) {
  Words bounds;
  for (std::size_t at = 0; at < values.size(); at += 2) {
    const double bound = double{values[at]} * bound_base + values[at + 1];
    const double least = at + 2 == values.size() ? static_cast<double>(elements) : bounds.empty() ? 0 : bounds.back();
    if (std::isnan(bound) || bound < least || bound > (at == 0 ? 0 : static_cast<double>(elements))) {
      throw InputError({file.name()}, fmt::format("its \"{}\" do not divide a group; use an undamaged checkpoint, or "
                                                  "remove \"{}\" from its metadata",
                                                  regions_name, settings_key));
    }
    bounds.push_back(static_cast<std::uint32_t>(bound));
  }
  return bounds;
}

void load_thresholds(Rank& rank, TensorFile& file, std::int64_t updates) {
  const SparseLayout& layout = *rank.program.sparse;
  std::vector<float> thresholds(threshold_values(layout));
  std::vector<float> regions(region_values(layout));
  file.read(thresholds_name(rank.number), 0, thresholds);
  if (!regions.empty()) file.read(regions_name, 0, regions);
  const std::size_t each = regions.size() / layout.groups.size();
  Words words;
  for (std::size_t group = 0; group < layout.groups.size(); ++group) {
    for (const float threshold :
         std::span(thresholds).subspan(group * sparse_threshold_words, sparse_threshold_words)) {
      words.push_back(std::bit_cast<std::uint32_t>(threshold));
    }
    const Words bounds =
        read_bounds(file, std::span(regions).subspan(group * each, each), layout.groups[group].elements);
    words.insert(words.end(), bounds.begin(), bounds.end());
  }
  rank.device.upload(rank.memory.address(half_of(layout.state, updates)), std::as_bytes(std::span(words)));
}

/// How many ranks' residuals of the tensor the file holds.
int saved_ranks(const TensorFile& file, const Tensor& tensor) {
  int ranks = 0;
  while (file.entries().contains(residual_name(ranks, tensor))) ++ranks;
  return ranks;
}

void load_residual(Rank& rank, TensorFile& file, const Placement& placement) {
  const SparseLayout& layout = *rank.program.sparse;
  const Tensor& tensor = rank.tensors[placement.tensor];
  const int saved = saved_ranks(file, tensor);
  HostCopy copy(rank.device);
  std::vector<float> read;
  copy.for_pieces(tensor.elements, [&](std::int64_t first, std::span<float> values) {
    std::ranges::fill(values, 0);
    read.resize(values.size());
    for (int source = rank.number; source < saved; source += layout.ranks) {
      file.read(residual_name(source, tensor), first, read);
      const float share = static_cast<float>(layout.ranks) / static_cast<float>(saved);
      for (std::size_t at = 0; at < values.size(); ++at) values[at] += share * read[at];
    }
    // Into both copies, since a dense step writes neither.
    for (const int half : {0, 1}) {
      copy.write(residual_of(rank, placement.extent, half).from(first), values);
    }
  });
}

}  // namespace

Array residual_of(const Rank& rank, Extent extent, std::int64_t updates) {
  return rank.memory.array(half_of(rank.program.sparse->residuals, updates)).from(extent.begin);
}

std::vector<RankTensor> sparse_tensors(const Rank& rank, std::int64_t updates) {
  if (!rank.program.sparse) return {};
  const SparseLayout& layout = *rank.program.sparse;
  const Array residuals = layout.residuals.exists() ? rank.memory.array(half_of(layout.residuals, updates)) : Array();
  const auto read_state = [&rank, updates](bool bounds) {
    return [&rank, updates, bounds](std::int64_t first, std::span<float> values) {
      std::copy_n(state_values(rank, updates, bounds).begin() + first, values.size(), values.begin());
    };
  };
  std::vector<RankTensor> tensors;
  for (int owner = 0; owner < layout.ranks; ++owner) {
    for (const auto& [tensor, extent] : rank.program.partitions.front().layout.placements) {
      const auto read = [&rank, own = residuals.from(extent.begin)](std::int64_t first, std::span<float> values) {
        if (own.data == nullptr) return std::fill(values.begin(), values.end(), 0.0F);
        HostCopy(rank.device).read(own.from(first), values);
      };
      tensors.push_back({residual_name(owner, rank.tensors[tensor]), owner, extent.size(), read});
    }
    if (layout.state.exists())
      tensors.push_back({thresholds_name(owner), owner, threshold_values(layout), read_state(false)});
  }
  if (layout.proposals.exists()) tensors.push_back({regions_name, 0, region_values(layout), read_state(true)});
  return tensors;
}

void add_sparse_metadata(const Rank& rank, std::int64_t updates, Metadata& metadata) {
  if (!rank.program.sparse || !rank.program.sparse->state.exists() || updates == rank.fresh_at) return;
  metadata[settings_key] = settings_of(*rank.program.sparse);
}

bool is_residual(const std::string& name) { return name.starts_with("residual/"); }

std::vector<std::string> loaded_residuals(const Plan& plan, const TensorFile& file) {
  const Program& program = plan.programs.front();
  if (!has_residuals(program)) return {};
  std::vector<std::string> names;
  for (const Placement& placement : program.partitions.front().layout.placements) {
    const Tensor& tensor = plan.stage_of(program).tensors[placement.tensor];
    for (int rank = saved_ranks(file, tensor) - 1; rank >= 0; --rank) names.push_back(residual_name(rank, tensor));
  }
  return names;
}

void require_sparse_state(const Plan& plan, const TensorFile& file) {
  const Program& program = plan.programs.front();
  if (!has_residuals(program)) return;
  const SparseLayout& layout = *program.sparse;
  for (const Placement& placement : program.partitions.front().layout.placements) {
    const Tensor& tensor = plan.stage_of(program).tensors[placement.tensor];
    for (int rank = saved_ranks(file, tensor) - 1; rank >= 0; --rank)
      file.require(residual_name(rank, tensor), tensor.elements);
  }
  if (!thresholds_hold(layout, file)) return;
  for (int rank = 0; rank < layout.ranks; ++rank) file.require(thresholds_name(rank), threshold_values(layout));
  if (layout.proposals.exists()) file.require(regions_name, region_values(layout));
}

void load_sparse_state(Rank& rank, TensorFile& file, std::int64_t updates) {
  if (!has_residuals(rank.program)) return;
  for (const Placement& placement : rank.program.partitions.front().layout.placements)
    load_residual(rank, file, placement);
  const SparseLayout& layout = *rank.program.sparse;
  const bool hold = thresholds_hold(layout, file);
  rank.fresh_at = hold ? 0 : updates;
  if (hold && updates > layout.options.warmup_steps) load_thresholds(rank, file, updates);
}

}  // namespace stepcast::executor
