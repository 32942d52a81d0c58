#include <doctest/doctest.h>

#include <array>
#include <limits>

#include "executor/cpu/cpu_device.hpp"
#include "sim/base/text.hpp"
#include "tests/executor/support/trials.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/paths.hpp"
#include "tests/support/variables.hpp"

namespace stepcast {
namespace {

using namespace testing;
using Options = DistributedOptimizer::Options;

TEST_CASE("the library matches a float64 reference on the caller's tensors, under every kind of storage and overlap") {
  for (unsigned seed = 0; const LibraryTrial& trial : library_trials()) {
    for (const int ranks : {1, 3}) {
      INFO(join(trial.settings, " "), " on ", ranks);
      const auto open = [&](executor::Network& network) {
        return executor::open_cpu_device(network, {.shuffle_seed = seed});
      };
      CHECK(try_library_on_threads(trial, ranks, open) == "");
      ++seed;
    }
  }
}

TEST_CASE("a framework's gradients may move, come late and be taken back, in any order of the streams") {
  for (const int ranks : {1, 2, 3}) {
    const auto open = [&](executor::Network& network) {
      return executor::open_cpu_device(network, {.shuffle_seed = ranks});
    };
    CHECK(try_framework_on_threads(ranks, open) == "");
  }
}

struct OneTensor {
  DistributedOptimizer open(Options options = {}) {
    options.backend = DistributedOptimizer::Backend::cpu;
    return DistributedOptimizer({parameter}, options);
  }

  std::array<float, 2> weight{1, 2};
  std::array<float, 2> gradient{};
  DistributedOptimizer::Parameter parameter{"w", 2, weight.data(), gradient.data(), DistributedOptimizer::Type::fp32};
};

TEST_CASE("the weights change only in step, by the rate and the loss scale that were set last") {
  OneTensor own;
  DistributedOptimizer optimizer = own.open({.settings = {"optimizer.kind=ddp"}});
  optimizer.set_loss_scale(8);
  own.gradient = {24, -32};
  optimizer.gradient_ready(0);
  optimizer.set_learning_rate(0.25);
  CHECK(own.weight == std::array<float, 2>{1, 2});
  optimizer.step();
  CHECK(own.weight[0] == doctest::Approx(0.75));
  CHECK(own.weight[1] == doctest::Approx(2.25));
  CHECK(optimizer.status().gradient_norm == 5);
  CHECK(*optimizer.loss_scale_on_device() == 8);
  optimizer.zero_gradients();
  CHECK(own.gradient == std::array<float, 2>{});
}

TEST_CASE("a tuned file for another model and cluster gives the library its optimizer") {
  const ScratchFolder scratch;
  const auto file = scratch.write("best.yaml", R"(
model: {layers: 2, hidden: 64, heads: 4, vocab: 100, seq: 16}
cluster: {topology: dgx-a100, gpus: 64}
batch: {micro: 2, global: 512}
optimizer: {kind: lamb, dwu_group_size: 8, lr: 0.5})");
  OneTensor own;
  DistributedOptimizer optimizer = own.open({.job_file = file});
  check_mentions(join(optimizer.warnings(), "\n"), {"64 GPUs", "dwu_group_size 8 -> 1"});
  own.gradient = {1, 1};
  optimizer.step();
  CHECK(own.weight[0] == 0.5F);
}

TEST_CASE("the library takes no weight that is not finite, and no fp16 without a loss scale") {
  OneTensor narrow;
  for (const auto type : {DistributedOptimizer::Type::model, DistributedOptimizer::Type::fp16}) {
    narrow.parameter.type = type;
    Options options{
        .settings = {type == DistributedOptimizer::Type::model ? "training.precision=fp16" : "optimizer.lr=1"}};
    check_mentions(input_error_of([&] { narrow.open(options); }), {"loss_scale_window"});
    options.loss_scale_window = 1000;
    CHECK(narrow.open(options).status().loss_scale == 65536);
  }
  OneTensor own;
  own.weight[1] = std::numeric_limits<float>::quiet_NaN();
  check_mentions(input_error_of([&] { own.open(); }), {"element 1", "\"w\"", "nan"});
}

TEST_CASE("the library's load keeps the loss scale that was set, and drops no state") {
  const ScratchFolder scratch;
  const std::string saved = scratch.path() / "saved";
  OneTensor own;
  DistributedOptimizer first = own.open();
  first.set_loss_scale(8);
  own.gradient = {1, 1};
  first.step();
  first.save(saved);
  DistributedOptimizer second = own.open();
  second.load(saved);
  CHECK(second.status().loss_scale == 8);
  check_mentions(input_error_of([&] { own.open({.settings = {"optimizer.kind=sparse"}}).load(saved); }), {"exp_avg/w"});
  CHECK_NOTHROW(own.open({.settings = {"optimizer.kind=sparse"}}).load(saved, true));
}

TEST_CASE("no kind and no setting rounds an fp32 weight") {
  for (const char* setting :
       {"kind: lamb", "kind: lamb, e5m2_allgather: true", "kind: adam, param_sync_dtype: bf16",
        "kind: adam, dtype: bf16", "kind: adam, dtype: fp16, param_sync_dtype: fp16, with_scaled_states: true",
        "kind: adam-2022, grad_sync_dtype: fp16", "kind: nemo-adam", "kind: megatron", "kind: ddp", "kind: fsdp",
        "kind: sparse, update: adam"}) {
    INFO(setting);
    OneTensor own;
    own.weight = {1.0000001F, 3.1415927F};
    DistributedOptimizer optimizer = own.open({.settings = {"optimizer={lr: 0, " + std::string(setting) + "}"}});
    own.gradient = {1, 1};
    optimizer.step();
    CHECK(own.weight == std::array{1.0000001F, 3.1415927F});
  }
  OneTensor own;
  check_mentions(join(own.open({.settings = {"optimizer.param_sync_dtype=bf16"}}).warnings(), "\n"),
                 {"param_sync_dtype is fp32, not bf16"});
}

TEST_CASE("a parameter without a gradient is not decayed, but one whose announced gradient is zero is") {
  OneTensor own;
  DistributedOptimizer optimizer = own.open({.settings = {"optimizer={lr: 0.5, weight_decay: 1}"}});
  optimizer.step();
  CHECK(own.weight == std::array<float, 2>{1, 2});
  optimizer.gradient_ready(0);
  optimizer.step();
  CHECK(own.weight == std::array<float, 2>{0.5, 1});
}

TEST_CASE("a process among a launcher's others does not train alone unless it says so") {
  for (const char* variable : {"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    const ScopedVariable launched(variable, "4");
    OneTensor own;
    check_mentions(input_error_of([&] { own.open(); }), {variable, "is 4", "trains_alone"});
    CHECK(own.open({.trains_alone = true}).status().steps == 0);
  }
}

TEST_CASE("a misuse of the library is named, and leaves the optimizer usable") {
  OneTensor own;
  check_mentions(input_error_of([&] { own.open({.settings = {"optimizer.bucket_cap=3"}}); }), {"bucket_cap_mb"});
  check_mentions(input_error_of([&] { own.open({.groups = {}}); }), {"\"w\"", "0 groups"});
  check_mentions(input_error_of([&] { own.open({.groups = {{.eps = -1}}}); }), {"eps"});
  check_mentions(input_error_of([&] { own.open({.settings = {"optimizer.kind=none"}}); }), {"none"});

  DistributedOptimizer optimizer = own.open({.settings = {"optimizer.kind=ddp"}});
  check_mentions(input_error_of([&] { optimizer.gradient_ready(1); }), {"no parameter 1"});
  check_mentions(input_error_of([&] { optimizer.set_learning_rate(0.1, 1); }), {"no group 1"});
  check_mentions(input_error_of([&] { optimizer.set_loss_scale(0); }), {"above 0"});
  check_mentions(input_error_of([&] { optimizer.load("/no/such/file"); }), {"/no/such/file"});
  optimizer.gradient_ready(0);
  check_mentions(input_error_of([&] { optimizer.gradient_ready(0); }), {"twice", "set_accumulating"});
  optimizer.step();
  CHECK(optimizer.status().steps == 1);

  own.parameter.gradient = nullptr;
  check_mentions(input_error_of([&] { own.open(); }), {"gradient is null"});
}

}  // namespace
}  // namespace stepcast
