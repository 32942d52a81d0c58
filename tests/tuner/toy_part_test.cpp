#include <doctest/doctest.h>

#include <algorithm>
#include <string>

#include "sim/engine/simulator.hpp"
#include "sim/job/resolve.hpp"
#include "sim/model/tensors.hpp"
#include "sim/model/transformer.hpp"
#include "sim/plan/check.hpp"
#include "sim/plan/planner.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/jobs.hpp"
#include "tuner/tuner.hpp"

namespace stepcast::testing {
namespace {

constexpr double toy_seconds = 5e-3;
constexpr std::int64_t toy_rows = 4098;  // Two ranks can split them, and four cannot.
constexpr std::int64_t toy_bytes_per_token = 1000;

/// One matrix, one kernel of a known time in each pass, and one collective.
class ToyPart : public LayerPart {
 public:
  ToyPart(TensorList& tensors, std::int64_t rows) : LayerPart(tensors) {
    tensors.add("toy.weight", {rows, sizes_.hidden}, TensorSplit::outputs, TensorRole::other);
    module_ = tensors.end_module();
  }

  void forward(PassWriter& out) const override {
    out.use(module_);
    out.kernel("toy", TimedWork{toy_seconds});
    out.communicate({"toy sum", Group::tensor, CollectiveOp::all_reduce, sizes_.type, sizes_.tokens});
  }

  void backward(PassWriter& out) const override {
    out.use(module_);
    out.kernel("toy gradient", TimedWork{toy_seconds});
    out.gradients_ready(module_);
  }

  Activations activations() const override { return {toy_bytes_per_token * sizes_.tokens}; }
  double flops_per_token() const override { return 7; }

 private:
  Module module_;
};

Job resolved(const JobDraft& draft) {
  Notes notes;
  return resolve(draft, notes);
}

JobDraft plain_draft(const std::string& more) {
  return draft_from(R"(
model: {layers: 8, hidden: 1024, heads: 16, vocab: 32000, seq: 1024}
cluster: {topology: dgx-a100, gpus: 8}
batch: {micro: 8, global: 64}
)" + more);
}

/// Layers 3, 4 and 5 have the part, so that two stages hold one and two of them.
JobDraft toy_draft(const std::string& more) {
  JobDraft draft = plain_draft(more);
  const std::vector<PartMaker> plain = runs_of(resolved(draft).model).front().parts;
  std::vector<PartMaker> with_toy = plain;
  with_toy.insert(with_toy.begin(), part_maker<ToyPart>(toy_rows));
  draft.runs = {{3, plain}, {3, with_toy}, {2, plain}};
  return draft;
}

TEST_CASE("a part of one's own adds its parameters, FLOPs and time to the layers that have it") {
  const Job plain = resolved(plain_draft(""));
  const Job toy = resolved(toy_draft(""));
  CHECK(parameter_count(toy) - parameter_count(plain) == 3 * toy_rows * 1024);
  CHECK(model_flops_per_step(toy) - model_flops_per_step(plain) == 3 * 3 * 7 * 64 * 1024);
  const Cluster cluster(toy.cluster);
  const double added = predict_step(toy, cluster).seconds - predict_step(plain, cluster).seconds;
  CHECK(added / (3 * 2 * toy_seconds) == doctest::Approx(1).epsilon(0.05));
}

TEST_CASE("each stage holds the tensors and activations of its own layers") {
  const std::string split = "parallel: {tp: 2, pp: 2}\n";
  const auto plain = build_workload(resolved(plain_draft(split)));
  const auto toy = build_workload(resolved(toy_draft(split)));
  for (const int stage : {0, 1}) {
    const int toys = stage + 1;
    const int in_flight = 2 - stage;
    CHECK(toy->stages[stage].tensors.size() - plain->stages[stage].tensors.size() == toys);
    CHECK(toy->stages[stage].activation_bytes - plain->stages[stage].activation_bytes ==
          toy_bytes_per_token * 8 * 1024 * toys * in_flight);
  }
  const std::vector<Tensor>& last = toy->stages[1].tensors;
  const auto weight = std::ranges::find(last, "layers.5.toy.weight", &Tensor::name);
  REQUIRE(weight != last.end());
  CHECK(weight->elements == toy_rows / 2 * 1024);
}

TEST_CASE("plans with the part pass the check") {
  for (const char* more : {"optimizer: {kind: lamb}", "optimizer: {kind: fsdp}\ntraining: {recompute: full}",
                           "optimizer: {kind: megatron}\nparallel: {tp: 2, pp: 2, vpp: 2}",
                           "optimizer: {kind: nemo-adam}\nparallel: {pp: 4}"}) {
    INFO(more);
    CHECK_NOTHROW(check_plan(make_plan(resolved(toy_draft(more)), 8), default_queue_count));
  }
}

TEST_CASE("runs must hold all layers, and a part's tensors must split evenly") {
  JobDraft draft = toy_draft("");
  draft.runs.pop_back();
  check_mentions(input_error_of([&] { resolved(draft); }), {"model.layers is 8", "hold 6"});
  const Job job = resolved(toy_draft("parallel: {tp: 4}"));
  check_mentions(input_error_of([&] { build_workload(job); }), {"parallel.tp is 4", "toy.weight (4098)"});
}

TEST_CASE("the tuner keeps the part in every candidate") {
  const Job job = resolved(toy_draft("optimizer: {kind: megatron}\ntraining: {recompute: full}"));
  const Cluster cluster(job.cluster);
  const Tuning tuning = Tuner(job, cluster, {.space = {.layout = true}}).tune();
  CHECK(tuning.best.step_seconds < tuning.baseline.step_seconds);
  CHECK(parameter_count(tuning.best.job) == parameter_count(job));
  CHECK(tuning.best.step_seconds == doctest::Approx(predict_step(tuning.best.job, cluster).seconds).epsilon(1e-4));
  CHECK(tuning.best.step_seconds > 3 * 2 * toy_seconds);
}

}  // namespace
}  // namespace stepcast::testing
