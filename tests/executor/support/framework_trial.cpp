#include <fmt/core.h>

#include <array>
#include <cmath>
#include <deque>

#include "executor/library/trainer.hpp"
#include "sim/base/text.hpp"
#include "tests/executor/support/ranks.hpp"
#include "tests/executor/support/trials.hpp"

namespace stepcast::testing {
namespace {

using Optimizer = DistributedOptimizer;

constexpr std::array<int, 4> sizes{700, 9, 130, 2100};
constexpr int rare = 2;  ///< Only rank 0 has a gradient of it, and only in even steps.
constexpr int steps = 5;
constexpr double rate = 0.5;
constexpr double decay = 0.25;
constexpr float loss_scale = 4;
constexpr float clip_factor = 0.5;

bool has_gradient(int step, int rank, int tensor) { return tensor != rare || (rank == 0 && step % 2 == 0); }
float gradient_of(int step, int rank, int tensor, int at) {
  return has_gradient(step, rank, tensor) ? static_cast<float>((at + 3 * step + 5 * rank + tensor) % 7 - 2) : 0;
}
double mean_gradient(int step, int ranks, int tensor, int at) {
  double sum = 0;
  for (int rank = 0; rank < ranks; ++rank) sum += gradient_of(step, rank, tensor, at);
  return sum / ranks;
}

/// Adam without momentum, and with an epsilon that keeps the gradient's size in the update.
double expected_weight(int ranks, int tensor, int at) {
  double weight = 1;
  for (int step = 0; step < steps; ++step) {
    const double gradient = clip_factor * mean_gradient(step, ranks, tensor, at);
    if (has_gradient(step, 0, tensor)) weight -= rate * (gradient / (std::abs(gradient) + 1) + decay * weight);
  }
  return weight;
}

double expected_norm(int step, int ranks) {
  double squares = 0;
  for (int tensor = 0; tensor < std::ssize(sizes); ++tensor) {
    for (int at = 0; at < sizes[tensor]; ++at) squares += std::pow(mean_gradient(step, ranks, tensor, at), 2);
  }
  return std::sqrt(squares);
}

void train_as_framework(const std::vector<std::string>& settings, OwnedNetwork network, const OpenDevice& open_device) {
  const int rank = network->rank();
  const int ranks = network->size();
  std::deque<std::vector<float>> memory;
  Optimizer::Options options{.backend = Optimizer::Backend::cpu, .settings = settings, .groups = {{.weight_decay = 1}}};
  executor::HostFramework framework{
      [&](std::int64_t bytes, bool) { return memory.emplace_back(bytes / 4 + 1).data(); }};
  std::vector<Optimizer::Parameter> parameters;
  for (const int size : sizes) {
    parameters.push_back(
        {std::to_string(size), size, memory.emplace_back(size, 1).data(), nullptr, Optimizer::Type::fp32});
    framework.moves_weight.push_back(parameters.size() % 2 == 0);
  }
  Optimizer::Trainer trainer(parameters, options, std::move(network), open_device, framework);
  trainer.set_group(0, {.lr = rate, .betas = {0, 0}, .eps = 1, .weight_decay = decay});

  for (int step = 0; step < steps; ++step) {
    if (step == 2) {
      // The ranks get unequally far with gradients that then turn out not to be the last.
      const std::vector<const void*> wrong(sizes.size(), memory.emplace_back(sizes.back(), 9).data());
      for (int tensor = 0; tensor <= rank; ++tensor) trainer.offer_gradient(tensor, wrong[tensor], nullptr);
      trainer.reduce(wrong, nullptr, nullptr);
      trainer.discard_reduction(nullptr);
    }
    std::vector<const void*> gradients;
    for (int tensor = 0; tensor < std::ssize(sizes); ++tensor) {
      std::vector<float>& values = memory.emplace_back(sizes[tensor]);
      for (int at = 0; float& value : values) value = loss_scale * gradient_of(step, rank, tensor, at++);
      gradients.push_back(has_gradient(step, rank, tensor) ? values.data() : nullptr);
      if (gradients.back() != nullptr && step > 0) trainer.offer_gradient(tensor, gradients.back(), nullptr);
    }
    trainer.reduce(gradients, &loss_scale, nullptr);
    if (float norm = 0; step % 2 == 1) {
      trainer.measure_norm(&norm, nullptr);
      if (!(std::abs(norm / expected_norm(step, ranks) - 1) < 1e-5)) throw std::runtime_error("the norm is wrong");
    }
    trainer.update(&clip_factor, nullptr);
  }
  for (int tensor = 0; tensor < std::ssize(sizes); ++tensor) {
    trainer.wait_for_weight(tensor, nullptr);
    for (int at = 0; at < sizes[tensor]; ++at) {
      const float weight = static_cast<const float*>(trainer.weight(tensor))[at];
      if (!(std::abs(weight - expected_weight(ranks, tensor, at)) < 1e-6))
        throw std::runtime_error(fmt::format("element {} of tensor {} is wrong", at, tensor));
    }
  }
}

}  // namespace

std::string try_framework_on_threads(int ranks, const OpenDevice& open_device) {
  std::string faults;
  for (const char* keys :
       {"bucket_cap_mb: 0.002",
        "bucket_cap_mb: 0.002, overlap_param_sync: true, contiguous_param_buffer: true, store_params: false",
        "bucket_cap_mb: 0.004, distributed_size: 1", "kind: adam-2022, bucket_cap_mb: 0.002", "kind: fsdp",
        "kind: megatron, bucket_size: 500, overlap_grad_reduce: true, overlap_param_gather: true"}) {
    const auto errors = errors_on_ranks(ranks, [&](OwnedNetwork network) {
      train_as_framework({fmt::format("optimizer={{{}}}", keys)}, std::move(network), open_device);
    });
    if (const std::string joined = join(errors, ""); !joined.empty()) faults += fmt::format("{}: {}; ", keys, joined);
  }
  return faults;
}

}  // namespace stepcast::testing
