#include "sim/plan/workload.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <tuple>

#include "sim/job/validity.hpp"
#include "sim/model/parts/parts.hpp"
#include "sim/model/tensors.hpp"
#include "sim/model/transformer.hpp"
#include "sim/plan/check.hpp"
#include "sim/plan/planner.hpp"
#include "tests/support/jobs.hpp"

namespace stepcast {
namespace {

using testing::job_from;

/// Visits a stage's operations in order, each with its call and the tensor that its marks count from.
void walk(const Workload& workload, int stage, const std::function<void(const Operation&, const Call&, int)>& visit) {
  for (const Call& call : workload.stages[stage].schedule) {
    for (int repeat = 0; repeat < call.repeat; ++repeat) {
      for (int i = call.begin; i < call.end; ++i) {
        visit(workload.blocks[call.block].operations[i], call, call.first_tensor + repeat * call.tensor_step);
      }
    }
  }
}

/// The operation, the group's size and the bytes.
using Kind = std::tuple<CollectiveOp, int, std::int64_t>;
using Counts = std::map<Kind, int>;

/// The collectives that one more layer adds to the forward or to the backward passes.
Counts layer_traffic(Job job, bool backward) {
  Counts counts;
  for (const int sign : {-1, 1}) {
    const auto workload = build_workload(job);
    walk(*workload, 0, [&](const Operation& operation, const Call& call, int) {
      const auto* collective = std::get_if<Collective>(&operation.body);
      if (collective == nullptr || call.final_gradients != backward) return;
      counts[{collective->op, workload->communicators[collective->communicator].shape.size,
              collective->elements * bytes_of(collective->type)}] += sign;
    });
    ++job.model.layers;
  }
  std::erase_if(counts, [](const auto& entry) { return entry.second == 0; });
  return counts;
}

double gemm_flops(const Job& job) {
  double flops = 0;
  const auto workload = build_workload(job);
  for (int stage = 0; stage < job.parallel.pp; ++stage) {
    walk(*workload, stage, [&](const Operation& operation, const Call&, int) {
      const auto* kernel = std::get_if<Kernel>(&operation.body);
      const auto* gemm = kernel != nullptr ? std::get_if<Gemm>(&kernel->work) : nullptr;
      if (gemm != nullptr) flops += 2.0 * gemm->m * gemm->n * gemm->k * gemm->batch;
    });
  }
  return flops * job.cluster.gpus / job.parallel.pp;
}

/// One micro-batch on each data-parallel rank. An activation has `x` bytes.
Job small_gpt(const Parallel& parallel, int data_parallel = 1) {
  Job job = job_from(R"(
model: {layers: 4, hidden: 64, heads: 8, kv_heads: 4, seq: 32, vocab: 256}
optimizer: {kind: megatron}
)");
  job.parallel = parallel;
  job.cluster.gpus = parallel.tp * parallel.cp * parallel.pp * data_parallel;
  job.batch.global = data_parallel;
  return job;
}
constexpr std::int64_t x = 32LL * 64 * 2;

constexpr CollectiveOp all_reduce = CollectiveOp::all_reduce;
constexpr CollectiveOp all_gather = CollectiveOp::all_gather;
constexpr CollectiveOp reduce_scatter = CollectiveOp::reduce_scatter;
constexpr CollectiveOp alltoall = CollectiveOp::alltoall;
constexpr CollectiveOp sendrecv = CollectiveOp::sendrecv;

TEST_CASE("tensor parallelism's traffic in a layer") {
  Job job = small_gpt({.tp = 4});
  CHECK(layer_traffic(job, false) == Counts{{{all_reduce, 4, x}, 2}});
  CHECK(layer_traffic(job, true) == Counts{{{all_reduce, 4, x}, 2}});
  job.training.recompute = Recompute::full;
  CHECK(layer_traffic(job, true) == Counts{{{all_reduce, 4, x}, 4}});

  job = small_gpt({.tp = 4, .sequence_parallel = true});
  CHECK(layer_traffic(job, false) == Counts{{{all_gather, 4, x}, 2}, {{reduce_scatter, 4, x}, 2}});
  CHECK(layer_traffic(job, true) == Counts{{{all_gather, 4, x}, 4}, {{reduce_scatter, 4, x}, 2}});

  job.parallel.tp_overlap = true;
  std::int64_t volume = 0;
  for (const auto& [kind, count] : layer_traffic(job, false)) volume += count * std::get<2>(kind);
  CHECK(volume == 4 * x);
}

TEST_CASE("the context ring passes keys and values, and twice as much backward") {
  const Job job = small_gpt({.cp = 4});
  constexpr std::int64_t keys_and_values = 2 * (x / 4) / 2;
  CHECK(layer_traffic(job, false) == Counts{{{sendrecv, 4, keys_and_values}, 3}});
  CHECK(layer_traffic(job, true) ==
        Counts{{{sendrecv, 4, keys_and_values}, 2}, {{sendrecv, 4, 2 * keys_and_values}, 2}});
}

TEST_CASE("both dispatchers' traffic in a layer") {
  Job job = small_gpt({.tp = 2, .ep = 4, .sequence_parallel = true}, 4);
  job.model.experts = 8;
  job.model.topk = 3;
  CHECK(layer_traffic(job, false) == Counts{{{all_gather, 2, x}, 1},
                                            {{reduce_scatter, 2, x}, 1},
                                            {{alltoall, 4, 3 * x / 2}, 2},
                                            {{alltoall, 2, x / 2}, 2},
                                            {{all_gather, 2, 3 * x}, 1},
                                            {{reduce_scatter, 2, 3 * x}, 1}});
  job.parallel.moe_dispatcher = MoeDispatcher::allgather;
  CHECK(layer_traffic(job, true) == Counts{{{all_gather, 2, x}, 2},
                                           {{reduce_scatter, 2, x}, 1},
                                           {{all_gather, 8, 4 * x}, 1},
                                           {{reduce_scatter, 8, 4 * x}, 1}});
}

TEST_CASE("a stage sends its own tokens, in the residual stream's type") {
  const auto sent_bytes = [](const Job& job) {
    std::int64_t bytes = 0;
    walk(*build_workload(job), 0, [&](const Operation& operation, const Call&, int) {
      const auto* transfer = std::get_if<Transfer>(&operation.body);
      if (transfer != nullptr && transfer->sends) bytes += transfer->elements * bytes_of(transfer->type);
    });
    return bytes;
  };
  Job job = small_gpt({.tp = 4, .pp = 2});
  CHECK(sent_bytes(job) == x);
  job.parallel.sequence_parallel = true;
  CHECK(sent_bytes(job) == x / 4);
  job.training.fp32_residual_connection = true;
  CHECK(sent_bytes(job) == x / 2);
}

TEST_CASE("groups follow Megatron's rank order") {
  const auto workload = build_workload(small_gpt({.tp = 2, .pp = 2}, 4));
  const auto group = [&](const char* name) {
    return std::ranges::find(workload->communicators, name, &Communicator::name)->shape.group_of(13);
  };
  CHECK(group("tensor") == RankGroup{12, 2, 1});
  CHECK(workload->replicas.group_of(13) == RankGroup{9, 4, 2});
  CHECK(group("pipeline") == RankGroup{5, 2, 8});
}

TEST_CASE("the GEMMs of all ranks add up to the model's FLOPs") {
  Job job =
      small_gpt({.tp = 2, .pp = 2, .vpp = 2, .cp = 2, .sequence_parallel = true, .defer_embedding_wgrad = true}, 2);
  job.batch.global = 8;
  job.model.causal = false;
  job.model.gated_mlp = true;
  job.training.flash_attention = false;
  CHECK(gemm_flops(job) == model_flops_per_step(job));

  job.model.experts = 4;
  job.parallel.ep = 2;
  job.parallel.grouped_gemm = false;
  const double routers = 3 * 2.0 * 8 * 32 * 64 * 4 * 4;
  CHECK(gemm_flops(job) == model_flops_per_step(job) + routers);
}

TEST_CASE("listed tensors launch only the work that has a time") {
  const auto workload = build_workload(job_from(R"(
model: {tensors: [{name: a, elements: 4, backward_us: 30}, {name: b, elements: 4, frozen: true, forward_us: 10}]}
cluster: {gpus: 2}
batch: {global: 4}
)"));
  std::vector<double> microseconds;
  std::vector<int> ready;
  walk(*workload, 0, [&](const Operation& operation, const Call& call, int first) {
    if (const auto* kernel = std::get_if<Kernel>(&operation.body)) {
      microseconds.push_back(std::round(1e6 * std::get<TimedWork>(kernel->work).seconds));
    }
    const auto* mark = std::get_if<GradientReady>(&operation.body);
    if (mark != nullptr && call.final_gradients) ready.push_back(first + mark->tensor);
  });
  CHECK(microseconds == std::vector<double>{10, 30, 10, 30});
  CHECK(ready == std::vector{0});
}

Job random_job(std::mt19937& random) {
  const auto pick = [&](int least, int most) { return least + static_cast<int>(random() % (most - least + 1)); };
  const auto flip = [&] { return pick(0, 1) == 1; };
  const Parallel parallel{.tp = pick(1, 2),
                          .pp = pick(1, 3),
                          .vpp = pick(1, 2),
                          .cp = pick(1, 2),
                          .ep = pick(1, 2),
                          .sequence_parallel = flip(),
                          .tp_overlap = flip(),
                          .p2p_overlap = flip(),
                          .moe_dispatcher = flip() ? MoeDispatcher::alltoall : MoeDispatcher::allgather,
                          .grouped_gemm = flip(),
                          .defer_embedding_wgrad = flip()};
  static const Job base = small_gpt({});
  Job job = base;
  job.parallel = parallel;
  job.cluster.gpus = 2 * parallel.tp * parallel.cp * parallel.pp;
  job.batch.global = 2LL * pick(1, 6);
  job.model.layers = pick(1, 12);
  job.model.experts = flip() ? 4 : 0;
  job.model.qk_norm = flip();
  job.model.norms_per_layer = pick(1, 4);
  job.model.tied_embeddings = flip();
  job.model.pooler = flip();
  job.model.token_types = pick(0, 1);
  job.model.extra_layer_parameters = pick(0, 1);
  job.model.extra_parameters = pick(0, 1);
  job.training.software = static_cast<Software>(pick(0, static_cast<int>(Software::native)));
  job.training.recompute = static_cast<Recompute>(pick(0, 2));
  job.training.recompute_method = flip() ? RecomputeMethod::uniform : RecomputeMethod::block;
  job.training.recompute_layers = pick(1, 3);
  return job;
}

void check_stage(const Workload& workload, int stage) {
  std::vector<int> all(workload.stages[stage].tensors.size());
  std::iota(all.begin(), all.end(), 0);
  std::vector<int> ready;
  std::set<int> used;
  std::set<int> used_backward;
  std::set<EventId> unjoined;
  bool in_order = true;
  walk(workload, stage, [&](const Operation& operation, const Call& call, int first) {
    if (const auto* use = std::get_if<WeightUse>(&operation.body)) {
      if (call.first_use) used.insert(first + use->tensor);
      if (operation.purpose == Purpose::backward) used_backward.insert(first + use->tensor);
      in_order = in_order && used.contains(first + use->tensor);
    } else if (const auto* mark = std::get_if<GradientReady>(&operation.body)) {
      in_order = in_order && std::ranges::count(ready, first + mark->tensor) == 0;
      if (call.final_gradients) ready.push_back(first + mark->tensor);
    } else if (const auto* record = std::get_if<RecordEvent>(&operation.body)) {
      if (operation.stream != main_stream) in_order = unjoined.insert(record->event).second && in_order;
    } else if (const auto* wait = std::get_if<WaitEvent>(&operation.body)) {
      unjoined.erase(wait->event);
    }
  });
  CHECK(in_order);
  CHECK(ready == all);
  CHECK(std::ranges::equal(used, all));
  CHECK(std::ranges::equal(used_backward, all));
  CHECK(unjoined.empty());
}

TEST_CASE("every tensor is used and is ready once, in order, and side streams are joined") {
  std::mt19937 random(4);
  for (int checked = 0; checked < 200;) {
    const Job job = random_job(random);
    if (!is_valid(job)) continue;
    ++checked;
    CAPTURE(checked);
    const auto workload = build_workload(job);
    for (int stage = 0; stage < job.parallel.pp; ++stage) check_stage(*workload, stage);
  }
}

/// Short runs of the keys' own layer, of a wider dense MLP alone, and of a norm alone.
void mix_layers(Model& model, std::mt19937& random) {
  const std::vector<std::vector<PartMaker>> kinds{
      runs_of(model).front().parts, {branch_part(), mlp_part(2 * model.ffn), residual_part()}, {norms_part(1, 1)}};
  for (int left = model.layers; left > 0; left -= model.runs.back().layers) {
    const int layers = std::min(left, 1 + static_cast<int>(random() % 3));
    model.runs.push_back({layers, kinds[random() % kinds.size()]});
  }
}

TEST_CASE("the same holds where the layers differ, and their plans pass the check") {
  std::mt19937 random(5);
  for (int checked = 0; checked < 100;) {
    Job job = random_job(random);
    mix_layers(job.model, random);
    if (!is_valid(job)) continue;
    ++checked;
    CAPTURE(checked);
    const auto workload = build_workload(job);
    for (int stage = 0; stage < job.parallel.pp; ++stage) check_stage(*workload, stage);
    CHECK_NOTHROW(check_plan(make_plan(job, 8, workload), default_queue_count));
  }
}

TEST_CASE("layers that alternate share their blocks, and their GEMMs add up to the model's FLOPs") {
  Job job = small_gpt({.tp = 2});
  job.training.flash_attention = false;
  const std::size_t uniform_blocks = build_workload(job)->blocks.size();
  const LayerRun mixer{1, {attention_part()}};
  const LayerRun mlp{1, {mlp_part(96)}};
  job.model.runs = {mixer, mlp, mixer, mlp};
  CHECK(build_workload(job)->blocks.size() == uniform_blocks + 2);
  CHECK(gemm_flops(job) == model_flops_per_step(job));
}

}  // namespace
}  // namespace stepcast
