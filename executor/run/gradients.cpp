#include "executor/run/gradients.hpp"

#include <fmt/core.h>

#include <cmath>

#include "executor/state/shares.hpp"
#include "executor/step/fingerprint.hpp"
#include "kernels/random.hpp"

namespace stepcast::executor {

std::string gradient_name(std::int64_t step, int rank, const Tensor& tensor) {
  return fmt::format("step{}/rank{}/{}", step, rank, tensor.name);
}

int gradient_source(const Plan& plan, const Tensor& tensor, int rank) {
  return tensor.sequence_parallel || tensor.tied_across_stages ? rank : replicas_of(plan, tensor).index_of(rank);
}

std::uint64_t seeded_gradient_key(const Plan& plan, int rank, std::uint64_t seed, const Tensor& tensor,
                                  const Share& share) {
  return kernels::mixed(kernels::mixed(seed, hash_of(share.name)), gradient_source(plan, tensor, rank));
}

Gradients::Gradients(Rank& rank, DType model_type, std::uint64_t seed, std::optional<TensorFile> file)
    : rank_(rank), model_type_(kernel_type(model_type)), file_(std::move(file)), copy_(rank.device) {
  for (int index = 0; const Tensor& tensor : rank.tensors) {
    const Share share = share_of(rank.plan, rank.number, index);
    const Array gradient = rank.memory.gradient(index++);
    kernels::Segment segment = copy_segment({nullptr, gradient.type}, gradient, tensor.frozen ? 0 : tensor.elements);
    segment.position = share.offset;
    segment.model = model_type_;
    const kernels::Convert zeroing = copy_kernel(rank, {&segment, 1});
    zeroings_.emplace_back(zeroing);
    draws_.emplace_back(kernels::Generate{zeroing.table, rank.counters,
                                          seeded_gradient_key(rank.plan, rank.number, seed, tensor, share),
                                          seeded_gradient_amplitude});
  }
}

void Gradients::write(const Mark& mark, std::int64_t step) {
  if (mark.kind == Mark::Kind::weight_use) return;
  if (mark.kind == Mark::Kind::final_gradient) {
    if (!file_) return rank_.device.launch(draws_[mark.tensor], Stream::main);
    const std::string name = gradient_name(step, rank_.number, rank_.tensors[mark.tensor]);
    if (file_->entries().contains(name)) return write_from_file(mark.tensor, name);
  }
  rank_.device.launch(zeroings_[mark.tensor], Stream::main);
}

void Gradients::write_from_file(int tensor, const std::string& name) {
  const float loss_scale = rank_.read_counters().loss_scale;
  copy_.for_pieces(rank_.tensors[tensor].elements, [&](std::int64_t first, std::span<float> values) {
    file_->read(name, first, values);
    copy_.round(values, model_type_, loss_scale);
    copy_.write(rank_.memory.gradient(tensor).from(first), values);
  });
}

float largest_gradient(Rank& rank, TensorFile& file) {
  const std::string own = fmt::format("/rank{}/", rank.number);
  HostCopy pieces(rank.device);
  float largest = 0;
  for (const auto& entry : file.entries()) {
    if (entry.first.find(own) == std::string::npos) continue;
    file.require(entry.first, entry.second.elements);
    pieces.for_pieces(entry.second.elements, [&](std::int64_t first, std::span<float> values) {
      file.read(entry.first, first, values);
      for (const float value : values) largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
    });
  }
  return largest;
}

std::optional<std::string> require_gradients(const Plan& plan, const TensorFile& file, std::int64_t first_step,
                                             std::int64_t steps) {
  std::vector<std::string> missing;
  for (std::int64_t step = first_step; step < first_step + steps; ++step) {
    for (int rank = 0; rank < plan.rank_count; ++rank) {
      const std::size_t missing_before = missing.size();
      bool found_any = false;
      for (const Tensor& tensor : plan.stage_of(plan.program_of(rank)).tensors) {
        if (tensor.frozen) continue;
        const std::string name = gradient_name(step, rank, tensor);
        const bool found = file.entries().contains(name);
        found ? file.require(name, tensor.elements) : missing.push_back(name);
        found_any |= found;
      }
      if (found_any || missing.size() == missing_before) continue;
      throw InputError({file.name()},
                       fmt::format("has no gradient for rank {} in step {}, such as \"{}\"; add them, or "
                                   "lower --steps or --ranks. Steps count from the start of training",
                                   rank, step, missing.back()));
    }
  }
  if (missing.empty()) return std::nullopt;
  return fmt::format("{} lacks {} of the gradients, such as \"{}\"; they count as zeros", file.name(), missing.size(),
                     missing.front());
}

}  // namespace stepcast::executor
