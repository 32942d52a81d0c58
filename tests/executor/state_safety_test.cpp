#include <doctest/doctest.h>
#include <fmt/core.h>

#include <limits>

#include "executor/state/checkpoint_format.hpp"
#include "tests/executor/support/ranks.hpp"
#include "tests/executor/support/tensor_files.hpp"
#include "tests/executor/support/trials.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/paths.hpp"

namespace stepcast::executor {
namespace {

using namespace testing;
namespace fs = std::filesystem;

constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

LocalJob one_tensor(std::string_view optimizer, std::string_view training = "precision: bf16") {
  return planned(fmt::format("{{model: {{tensors: [{{name: a, elements: 2}}]}}, training: {{{}}}, optimizer: {{{}}}}}",
                             training, optimizer),
                 2);
}

std::string error_of(const LocalJob& local, const RunOptions& options) {
  try {
    run_on_cpu(local, options);
  } catch (const std::exception& error) {
    return error.what();
  }
  return {};
}

TEST_CASE("a resume that would leave out or round state is refused, unless that is asked for") {
  const ScratchFolder scratch;
  const fs::path saved = scratch.path() / "saved";
  const fs::path copy = scratch.path() / "copy";
  std::string frozen = small_job("kind: lamb");
  frozen.insert(frozen.find("elements: 300"), "frozen: true, ");
  struct Change {
    std::string from, to;
    const char* lost;
  };
  for (const auto& [from, to, lost] : std::vector<Change>{
           {"lamb", small_job("kind: sparse"), "exp_avg/a"},
           {"lamb", small_job("kind: sparse, momentum: 0.9"), "exp_avg_sq/a"},
           {"lamb", frozen, "exp_avg/a"},
           {"lamb", small_job("kind: adam, dtype: bf16"), "round to bf16"},
           {"lamb", small_job("kind: adam, store_params: false, param_sync_dtype: fp16"), "round to fp16"},
           {"sparse, warmup_steps: 0, update: adam", small_job("kind: megatron"), "residual/rank0/a"},
           {"sparse, warmup_steps: 0", small_job("kind: sparse, scheme: dense"), "residual/rank0/a"}}) {
    INFO(to);
    for (const fs::path& path : {saved, copy})
      run_on_cpu(planned(small_job("kind: " + from), 2), {.steps = 2, .save = path});
    check_mentions(error_of(planned(to, 1), {.steps = 0, .resume = saved, .save = saved}), {lost, "--drop-state"});
    check_mentions(error_of(planned(to, 3), {.steps = 0, .resume = saved, .save = saved}),
                   {"[rank 2]", "--drop-state"});
    CHECK(same_bytes(saved, copy));
    CHECK(run_on_cpu(planned(to, 2), {.resume = saved, .drops_state = true}).first_step == 2);
  }
}

TEST_CASE("residuals that are all zeros are no state to lose") {
  const ScratchFolder scratch;
  const fs::path saved = scratch.path() / "saved";
  run_on_cpu(planned(small_job("kind: sparse, scheme: dense, update: adam"), 2), {.steps = 2, .save = saved});
  CHECK(error_of(planned(small_job("kind: megatron"), 2), {.resume = saved}) == "");
}

TEST_CASE("a moving loss scale goes on with its window, and a fixed one is the job's") {
  const ScratchFolder scratch;
  const fs::path saved = scratch.path() / "saved";
  const LocalJob local = one_tensor("kind: lamb", "precision: fp16, loss_scale: 16");
  run_on_cpu(local, {.steps = 3, .loss_scale_window = 2, .save = saved});
  CHECK(run_on_cpu(local, {.steps = 0, .resume = saved, .save = saved}).loss_scale == 32);
  CHECK(run_on_cpu(local, {.steps = 1, .resume = saved}).loss_scale == 64);
  CHECK(run_on_cpu(local, {.steps = 3, .loss_scale_window = 0, .resume = saved, .save = saved}).loss_scale == 16);
  CHECK(run_on_cpu(one_tensor("kind: lamb", "precision: fp16, loss_scale: 4"), {.resume = saved}).loss_scale == 4);
}

TEST_CASE("without a stated loss scale, fp16 neither flushes small gradients nor skips large ones") {
  const ScratchFolder scratch;
  const fs::path saved = scratch.path() / "saved";
  for (const char* kind : {"kind: lamb", "kind: megatron"}) {
    const LocalJob local = one_tensor(fmt::format("{}, betas: [0.5, 0.5], max_grad_norm: 0", kind), "precision: fp16");
    for (const float size : {0x1p-30F, 0x1p10F}) {
      const auto gradients =
          scratch.write("gradients", file_of({{"step0/rank0/a", {size, 0}}, {"step0/rank1/a", {size, 0}}}));
      const RunReport report = run_on_cpu(local, {.gradients = gradients, .save = saved});
      CHECK(report.loss_scale_window == automatic_loss_scale_window);
      CHECK(tensors_in(saved).at("exp_avg/a") == std::vector<float>{size / 2, 0});
    }
  }
  CHECK(run_on_cpu(one_tensor("kind: lamb"), {}).loss_scale == 1);
}

TEST_CASE("a save replaces no weights and no checkpoint of more steps, unless that is asked for") {
  const ScratchFolder scratch;
  const fs::path saved = scratch.path() / "saved.safetensors";
  const LocalJob local = one_tensor("kind: lamb");
  const auto refusal = [&](const RunOptions& options) {
    return input_error_of([&] { check_files(local.plan, options, true); });
  };
  run_on_cpu(local, {.steps = 2, .save = scratch.path() / "early"});
  run_on_cpu(local, {.steps = 5, .save = saved});
  check_mentions(refusal({.steps = 4, .save = saved}), {"5 steps", "after 4", "--overwrite"});
  check_mentions(refusal({.steps = 2, .resume = scratch.path() / "early", .save = saved}), {"5 steps", "after 4"});
  check_mentions(refusal({.save = scratch.write("weights", file_of({{"a", {1, 2}}}))}), {"is no checkpoint"});
  CHECK(check_files(local.plan, {.steps = 5, .save = saved}, true).empty());
  CHECK(check_files(local.plan, {.steps = 0, .resume = saved, .save = saved}, true).empty());

  const RunReport stopped = run_on_cpu(local, {.steps = 9, .save = saved, .asked_to_stop = [] { return true; }});
  CHECK(stopped.checkpoint == scratch.path() / "saved.step1.safetensors");
  CHECK(saved_steps(TensorFile(stopped.checkpoint)) == 1);
  CHECK(saved_steps(TensorFile(saved)) == 5);

  const RunOptions overwriting{.steps = 1, .save = saved, .overwrites = true};
  CHECK(check_files(local.plan, overwriting, true).empty());
  run_on_cpu(local, overwriting);
  CHECK(saved_steps(TensorFile(saved)) == 1);
}

TEST_CASE("weights and moments that are not finite are refused with their name") {
  const ScratchFolder scratch;
  const LocalJob local = one_tensor("kind: lamb", "precision: fp16");
  for (const float odd : {not_a_number, -std::numeric_limits<float>::infinity(), 1e5F}) {
    check_mentions(error_of(local, {.weights = scratch.write("weights", file_of({{"a", {1, odd}}}))}),
                   {"[rank 1]", "weights: element 1 of the weight \"a\""});
  }
  for (const auto& [name, odd] :
       {std::pair{"param/a", not_a_number}, {"exp_avg/a", not_a_number}, {"exp_avg_sq/a", -1.0F}}) {
    Tensors tensors{{"param/a", {1, 2}}, {"exp_avg/a", {0, 0}}, {"exp_avg_sq/a", {0, 0}}};
    tensors[name].back() = odd;
    check_mentions(error_of(local, {.resume = scratch.write("saved", file_of(tensors, metadata_of({})))}),
                   {name, "holds"});
  }
}

TEST_CASE("a run whose weights overflow fails, and leaves the checkpoint that it came from") {
  const ScratchFolder scratch;
  const fs::path saved = scratch.path() / "saved";
  run_on_cpu(one_tensor("kind: ddp", "precision: fp16"), {.save = saved});
  const LocalJob diverging = one_tensor("kind: ddp, lr: 100, weight_decay: 1", "precision: fp16");
  check_mentions(error_of(diverging, {.steps = 9, .resume = saved, .save = saved}),
                 {"no longer finite", "optimizer.lr"});
  CHECK(saved_steps(TensorFile(saved)) == 1);
}

}  // namespace
}  // namespace stepcast::executor
