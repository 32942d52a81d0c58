#include <fmt/core.h>

#include <array>
#include <cmath>
#include <cstring>
#include <deque>
#include <limits>

#include "executor/library/trainer.hpp"
#include "kernels/cpu/run.hpp"
#include "sim/base/text.hpp"
#include "tests/executor/support/exact_inputs.hpp"
#include "tests/executor/support/ranks.hpp"
#include "tests/executor/support/trials.hpp"
#include "tests/support/paths.hpp"

namespace stepcast::testing {
namespace {

using Optimizer = DistributedOptimizer;

struct TensorSpec {
  const char* name;
  std::int64_t elements;
  bool is_wide;  ///< In fp32, where the trial mixes types.
  int group;
  bool frozen;
};
constexpr std::array<TensorSpec, 5> specs{{{"head", 700, false, 0, false},
                                           {"norm", 9, true, 1, false},
                                           {"table", 50, false, 0, true},
                                           {"rare", 130, false, 1, false},
                                           {"body", 2100, false, 0, false}}};
constexpr int rare = 3;    ///< It has a gradient only in even steps.
constexpr int silent = 4;  ///< Its gradient is announced only in even steps, and on odd ranks not even then.
constexpr int overflowing_step = 2;
constexpr int steps = 6;
constexpr std::array<double, 2> decays{0.1, 0};
constexpr std::array<double, 2> first_betas{0.5, 0.8};
constexpr double second_beta = 0.6;
constexpr double eps = 0.05;

double rate_of(int step, int group) { return 0.1 / (1 + step + group); }

float gradient_of(int step, int micro_batch, int rank, int tensor, std::int64_t at) {
  if (tensor == rare && step % 2 == 1) return 0;
  const int salt = 7 * tensor + 5 * rank + 11 * step + 3 * micro_batch;
  return static_cast<float>((at * at + salt) % 31 - 10) / 128;
}

std::vector<double> expected_weight(int tensor, int ranks, bool lamb) {
  const TensorSpec& spec = specs[tensor];
  std::vector<double> weight(spec.elements);
  for (std::int64_t at = 0; at < spec.elements; ++at) weight[at] = test_weight(spec.name, at);
  std::vector<double> m(weight.size());
  std::vector<double> v(weight.size());
  std::vector<double> change(weight.size());
  const double beta = first_betas[spec.group];
  for (int step = 0, updates = 0; step < steps && !spec.frozen; ++step) {
    if (step == overflowing_step || (tensor == rare && step % 2 == 1)) continue;
    ++updates;
    std::array<double, 2> squares{};
    for (std::int64_t at = 0; at < spec.elements; ++at) {
      double g = 0;
      for (int part = 0; part < 2 * ranks; ++part)
        g += gradient_of(step, part % 2, part / 2, tensor, at) / static_cast<double>(ranks);
      m[at] = beta * m[at] + (1 - beta) * g;
      v[at] = second_beta * v[at] + (1 - second_beta) * g * g;
      change[at] =
          m[at] / (1 - std::pow(beta, updates)) / (std::sqrt(v[at] / (1 - std::pow(second_beta, updates))) + eps) +
          decays[spec.group] * weight[at];
      squares = {squares[0] + weight[at] * weight[at], squares[1] + change[at] * change[at]};
    }
    const double trust = lamb && decays[spec.group] != 0 ? std::sqrt(squares[0] / squares[1]) : 1;
    for (std::int64_t at = 0; at < spec.elements; ++at) weight[at] -= rate_of(step, spec.group) * trust * change[at];
  }
  return weight;
}

class Caller {
 public:
  Caller(const LibraryTrial& trial, int rank, const OpenOptimizer& open, const CallerMemory& memory)
      : rank_(rank), memory_(memory), holds_(trial.holds_tensors), mixes_(trial.mixes_types) {
    std::vector<Optimizer::Parameter> parameters;
    for (const TensorSpec& spec : specs) {
      parameters.push_back(
          {spec.name, spec.elements, memory.allocate(4 * spec.elements), memory.allocate(4 * spec.elements),
           spec.is_wide && mixes_ ? Optimizer::Type::fp32 : Optimizer::Type::model, spec.group, spec.frozen});
      std::vector<float> values(spec.elements);
      for (std::int64_t at = 0; float& value : values) value = rank == 0 ? test_weight(spec.name, at++) : 9;
      write(parameters.back().weight, spec.is_wide && mixes_, values);
    }
    Optimizer::Options options{
        .settings = {"training={precision: fp16, loss_scale: 64}", fmt::format("optimizer.eps={}", eps)},
        .groups = {},
        .holds_tensors = holds_,
        .loss_scale_window = 2};
    options.settings.insert(options.settings.end(), trial.settings.begin(), trial.settings.end());
    for (const int group : {0, 1})
      options.groups.push_back({.weight_decay = decays[group], .betas = {{first_betas[group], second_beta}}});
    optimizer = open(parameters, options);
  }

  void run_step(int step) {
    const float loss_scale = optimizer->status().loss_scale;
    optimizer->zero_gradients(memory_.stream);
    for (const int micro_batch : {0, 1}) {
      optimizer->set_accumulating(micro_batch == 0);
      // Out of order, which must only delay the reductions.
      for (const int tensor : {1, 0, 3, 4}) {
        if (tensor == rare && step % 2 == 1) continue;
        std::vector<float> values = read(optimizer->gradient(tensor), tensor);
        for (std::int64_t at = 0; float& value : values)
          value += loss_scale * gradient_of(step, micro_batch, rank_, tensor, at++);
        if (step == overflowing_step && rank_ == 0) values[0] = std::numeric_limits<float>::infinity();
        write(optimizer->gradient(tensor), is_fp32(tensor), values);
        if (tensor != silent || (step % 2 == 0 && rank_ % 2 == 0)) optimizer->gradient_ready(tensor, memory_.stream);
      }
    }
    for (const int group : {0, 1}) optimizer->set_learning_rate(rate_of(step, group), group);
    optimizer->step(memory_.stream);
  }

  std::vector<std::vector<float>> weights() {
    std::vector<std::vector<float>> all(specs.size());
    for (int tensor = std::ssize(specs) - 1; tensor >= 0; --tensor) {
      optimizer->wait_for_weight(tensor, memory_.stream);
      all[tensor] = read(optimizer->weight(tensor), tensor);
    }
    return all;
  }

  std::unique_ptr<Optimizer::Trainer> optimizer;

 private:
  bool is_fp32(int tensor) const { return specs[tensor].is_wide && mixes_ && !holds_; }

  void write(void* to, bool fp32, const std::vector<float>& values) const {
    const kernels::Type type = fp32 ? kernels::Type::fp32 : kernels::Type::fp16;
    std::vector<float> stored(values.size());
    kernels::cpu::convert(
        {.input = values.data(), .output = stored.data(), .elements = std::ssize(values), .formats = {.output = type}});
    memory_.copy(to, stored.data(), values.size() * bytes_of(type));
  }

  std::vector<float> read(const void* from, int tensor) const {
    const kernels::Type type = is_fp32(tensor) ? kernels::Type::fp32 : kernels::Type::fp16;
    std::vector<float> stored(specs[tensor].elements);
    std::vector<float> values(stored.size());
    memory_.copy(stored.data(), from, stored.size() * bytes_of(type));
    kernels::cpu::convert(
        {.input = stored.data(), .output = values.data(), .elements = std::ssize(values), .formats = {.input = type}});
    return values;
  }

  int rank_;
  const CallerMemory& memory_;
  bool holds_;
  bool mixes_;
};

}  // namespace

std::vector<LibraryTrial> library_trials() {
  const std::string lamb = "optimizer.kind=lamb";
  const std::string buckets = "optimizer.bucket_cap_mb=0.002";
  const std::string overlap = "optimizer.overlap_param_sync=true";
  const std::string contiguous =
      "optimizer={contiguous_grad_buffer: true, contiguous_param_buffer: true, param_sync_dtype: fp16}";
  const std::string megatron =
      "optimizer={kind: megatron, bucket_size: 500, overlap_grad_reduce: true, overlap_param_gather: true}";
  const std::string graphs = "training.cuda_graphs=true";
  std::vector<LibraryTrial> trials{
      {{lamb}},
      {{lamb, "optimizer={set_param_views_to_flat_buffer: true, clip_after_ar: false, fuse_scale: true}"}},
      {{lamb, graphs}},
      {{buckets}},
      {{buckets, overlap}},
      {{buckets, overlap, graphs}},
      {{buckets, overlap, contiguous}},
      {{buckets, overlap, contiguous}, true},
      {{megatron}, true},
      {{megatron, graphs}},
      {{"optimizer.kind=adam-2022", buckets}},
      {{"optimizer.kind=ddp"}},
      {{"optimizer.kind=fsdp"}},
      {{"optimizer.kind=nemo-adam", buckets}}};
  for (const std::size_t count = trials.size(); trials.size() < 2 * count;) {
    trials.push_back(trials[trials.size() - count]);
    trials.back().mixes_types = true;
  }
  return trials;
}

std::string try_library(const LibraryTrial& trial, int rank, int ranks, const OpenOptimizer& open,
                        const CallerMemory& memory, const std::filesystem::path& checkpoint) {
  constexpr int saved_step = 4;
  Caller caller(trial, rank, open, memory);
  std::string faults;
  for (int step = 0; step < steps; ++step) {
    if (step == saved_step) caller.optimizer->save(checkpoint);
    caller.weights();
    caller.run_step(step);
    if (caller.optimizer->status().skipped != (step == overflowing_step))
      faults += fmt::format("the verdict on step {} is wrong; ", step);
  }
  const auto weights = caller.weights();
  for (int tensor = 0; tensor < std::ssize(specs); ++tensor) {
    const std::vector<double> expected = expected_weight(tensor, ranks, trial.settings.front().ends_with("lamb"));
    const bool is_exact = specs[tensor].is_wide && trial.mixes_types && !trial.holds_tensors;
    const double tolerance = is_exact ? 2e-6 : 1.5e-3;
    int wrong = 0;
    for (std::size_t at = 0; at < expected.size(); ++at)
      wrong += !(std::abs(weights[tensor][at] - expected[at]) < tolerance);
    if (wrong > 0) faults += fmt::format("{} weights of {} are wrong; ", wrong, specs[tensor].name);
  }
  // From 64: doubled after step 1, halved by the overflow, doubled after step 4.
  const Optimizer::Status status = caller.optimizer->status();
  if (status.loss_scale != 128 || status.steps != steps || status.skipped_steps != 1) faults += "the status is wrong; ";

  caller.optimizer->load(checkpoint);
  if (caller.weights() == weights) faults += "loading left the weights as they were; ";
  for (int step = saved_step; step < steps; ++step) {
    caller.weights();
    caller.run_step(step);
  }
  if (caller.weights() != weights) faults += "the steps after loading gave other weights; ";
  return faults;
}

std::string try_library_on_threads(const LibraryTrial& trial, int ranks, const OpenDevice& open_device) {
  const ScratchFolder scratch;
  return join(errors_on_ranks(
                  ranks,
                  [&](OwnedNetwork network) {
                    std::deque<std::vector<std::byte>> owned;
                    const CallerMemory memory{[&](std::size_t bytes) { return owned.emplace_back(bytes).data(); },
                                              std::memcpy};
                    const auto open = [&](const auto& parameters, Optimizer::Options options) {
                      options.backend = Optimizer::Backend::cpu;  // Threads must not part with collectives unfinished.
                      return std::make_unique<Optimizer::Trainer>(parameters, options, std::move(network), open_device);
                    };
                    const std::string faults =
                        try_library(trial, network->rank(), ranks, open, memory, scratch.path() / "saved");
                    if (!faults.empty()) throw std::runtime_error(faults);
                  }),
              "");
}

}  // namespace stepcast::testing
