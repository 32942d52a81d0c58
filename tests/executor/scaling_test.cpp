#include <doctest/doctest.h>
#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "executor/state/load.hpp"
#include "executor/step/runner.hpp"
#include "executor/step/shard.hpp"
#include "tests/executor/support/ranks.hpp"
#include "tests/executor/support/tensor_files.hpp"
#include "tests/support/paths.hpp"

namespace stepcast::executor {
namespace {

using namespace testing;

constexpr const char* model = "model: {layers: 1, hidden: 8, heads: 2, vocab: 256, seq: 8}\n";

/// The values of the model's FP8 weights.
std::vector<float> fp8_weights(Rank& rank) {
  HostCopy copy(rank.device);
  std::vector<float> all;
  for (int tensor = -1; const Home& home : homes_of(rank.program)) {
    if (!rank.tensors[++tensor].fp8) continue;
    float scale = 0;
    copy.read(rank.memory.array({home.partition->fp8_scales, home.placement}), {&scale, 1});
    all.resize(all.size() + rank.tensors[tensor].elements);
    copy.read(rank.memory.weight(tensor), std::span(all).last(rank.tensors[tensor].elements), 1 / scale);
  }
  return all;
}

TEST_CASE("an FP8 weight that grows fiftyfold keeps its value, through the amax of all its owners") {
  for (const char* kind : {"megatron", "nemo-adam, bucket_cap_mb: 0.001"}) {
    INFO(std::string(kind));
    const LocalJob local = planned(fmt::format("{}training: {{precision: fp8, fp8_params: true}}\n"
                                               "optimizer: {{kind: {}, lr: 0.01, weight_decay: 0}}",
                                               model, kind),
                                   2);
    on_cpu_ranks(2, [&](Network& network, Device& device) {
      Rank rank(local.plan, network, device);
      Runner runner(rank);
      load_state(rank, [](Field, int, std::int64_t, std::span<float> values) { std::ranges::fill(values, 0.01F); });
      // Only a tensor's first element has a gradient, so Adam raises it by the rate in each step.
      const Runner::Model backward = [&](const Mark& mark) {
        if (mark.kind == Mark::Kind::weight_use) return;
        std::vector<float> gradient(rank.tensors[mark.tensor].elements);
        gradient.front() = -1;
        HostCopy(device).write(rank.memory.gradient(mark.tensor), gradient);
      };
      while (runner.step() < 49) runner.run_step(backward);
      device.finish_all();
      const std::vector<float> weights = fp8_weights(rank);
      CHECK(std::ranges::count(weights, 0.5F) == 4);
      CHECK(std::abs(std::ranges::min(weights) / 0.01F - 1) < 0x1p-4F);
    });
  }
}

TEST_CASE("LAMB's update does not depend on the tensor-parallel size") {
  const ScratchFolder scratch;
  const auto weights_after = [&](int tp) {
    const std::string job = fmt::format(
        "{}training: {{precision: fp32}}\nparallel: {{tp: {}}}\noptimizer: {{kind: lamb, lr: 0.1, weight_decay: 0.1}}",
        model, tp);
    const std::filesystem::path saved = scratch.path() / std::to_string(tp);
    run_on_cpu(planned(job, 2 * tp), {.steps = 3, .save = saved});
    return tensors_in(saved);
  };
  const Tensors split = weights_after(2);
  for (const auto& [name, values] : weights_after(1)) {
    INFO(name);
    CHECK(std::ranges::equal(values, split.at(name),
                             [](float one, float other) { return std::abs(one - other) < 1e-6F; }));
  }
}

}  // namespace
}  // namespace stepcast::executor
