#include "executor/validate/reference_inputs.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <memory>

#include "executor/run/gradients.hpp"
#include "executor/state/checkpoint_format.hpp"
#include "kernels/cpu/run.hpp"
#include "kernels/random.hpp"
#include "kernels/scalars.hpp"
#include "sim/plan/sparse/layout.hpp"

namespace stepcast::executor {
namespace {

using SharedFile = std::shared_ptr<TensorFile>;

SharedFile open_if_named(const std::filesystem::path& path) {
  return path.empty() ? nullptr : std::make_shared<TensorFile>(path);
}

bool read_if_present(TensorFile& file, const std::string& name, std::int64_t first, std::span<float> values) {
  if (!file.entries().contains(name)) return false;
  file.read(name, first, values);
  return true;
}

/// A backward pass stores its gradients times the loss scale, in the model's type.
void round_as_stored(std::span<float> values, kernels::Type type, float loss_scale) {
  std::vector<float> stored(values.size());
  const std::int64_t elements = std::ssize(values);
  kernels::cpu::convert(
      {.input = values.data(), .output = stored.data(), .elements = elements, .formats = {.output = type}}, loss_scale);
  kernels::cpu::convert(
      {.input = stored.data(), .output = values.data(), .elements = elements, .formats = {.input = type}},
      1 / loss_scale);
}

void draw_gradient(std::uint64_t key, std::int64_t first, std::span<float> values) {
  for (auto position = static_cast<std::uint32_t>(first); float& value : values) {
    value = seeded_gradient_amplitude * kernels::random_value(key, position++);
  }
}

/// Those of another number of ranks are dealt out so that their mean stays.
void read_residuals(TensorFile& file, const Tensor& tensor, std::int64_t first, SparseReference::State& state) {
  const auto name_of_rank = [&](int rank) { return fmt::format("residual/rank{}/{}", rank, tensor.name); };
  int saved = 0;
  while (file.entries().contains(name_of_rank(saved))) ++saved;
  std::vector<float> values(tensor.elements);
  for (int rank = 0; rank < saved; ++rank) {
    file.read(name_of_rank(rank), 0, values);
    const float share = static_cast<float>(state.residuals.size()) / static_cast<float>(saved);
    std::vector<float>& residual = state.residuals[rank % state.residuals.size()];
    for (std::int64_t at = first; const float value : values) residual[at++] += share * value;
  }
}

void read_group(TensorFile& file, const Plan& plan, int group, bool thresholds_hold, SparseReference::State& state) {
  const Program& program = plan.programs.front();
  const auto [offset, elements] = program.sparse->groups[group];
  for (const auto& [tensor, extent] : program.partitions.front().layout.placements) {
    if (extent.begin < offset || extent.begin >= offset + elements) continue;
    read_residuals(file, plan.stage_of(program).tensors[tensor], extent.begin - offset, state);
  }
  for (int rank = 0; thresholds_hold && rank < plan.rank_count; ++rank) {
    std::array<float, sparse_threshold_words> local_and_global{};
    file.read(fmt::format("thresholds/rank{}", rank), group * sparse_threshold_words, local_and_global);
    state.thresholds.push_back(local_and_global[0]);
    state.global_threshold = local_and_global[1];
  }
}

}  // namespace

ReferenceInputs inputs_of_run(const Rank& rank, const Plan& plan, DType model_type, const RunOptions& options) {
  const bool resumes = !options.resume.empty();
  const SharedFile first = open_if_named(resumes ? options.resume : options.weights);
  const SharedFile gradients = open_if_named(options.gradients);
  const std::uint64_t seed = options.seed;

  const auto counters = std::make_shared<kernels::Counters>(rank.read_counters());
  ReferenceInputs inputs{.updates = counters->updates};
  inputs.after_step = [counters, window = rank.options.loss_scale_window](bool skipped) {
    counters->skipped = skipped ? 1 : 0;
    if (window > 0) kernels::adapt_loss_scale(*counters, window);
  };
  inputs.start = [=](Field field, const Share& share, std::span<float> values) {
    if (field != Field::param && !resumes) return;
    if (!first) return draw_seeded_weights(share, seed, 0, values);
    if (resumes || !read_if_present(*first, share.name, share.offset, values))
      read_if_present(*first, checkpoint_name(field, share.name), share.offset, values);
  };
  inputs.gradient = [=, &plan](std::int64_t step, int holder, int index, std::span<float> values) {
    const Tensor& tensor = plan.stage_of(plan.program_of(holder)).tensors[index];
    if (!gradients) {
      const Share share = share_of(plan, holder, index);
      draw_gradient(kernels::mixed(seeded_gradient_key(plan, holder, seed, tensor, share), step), share.offset, values);
    } else if (!read_if_present(*gradients, gradient_name(step, holder, tensor), 0, values)) {
      std::ranges::fill(values, 0);
    }
    round_as_stored(values, kernel_type(model_type), counters->loss_scale);
  };
  if (!gradients) inputs.gradient_variance = seeded_gradient_amplitude * seeded_gradient_amplitude / 3;
  if (const auto& sparse = rank.program.sparse; resumes && sparse) {
    const bool thresholds_hold =
        sparse->state.exists() && rank.fresh_at != inputs.updates && inputs.updates > sparse->options.warmup_steps;
    inputs.resume_group = [=, &plan](int group, SparseReference::State& state) {
      read_group(*first, plan, group, thresholds_hold, state);
    };
  }
  return inputs;
}

}  // namespace stepcast::executor
