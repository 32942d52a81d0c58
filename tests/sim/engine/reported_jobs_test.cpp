#include <doctest/doctest.h>

#include <numeric>
#include <string>
#include <vector>

#include "sim/engine/simulator.hpp"
#include "sim/job/options.hpp"
#include "sim/optimizers/megatron/megatron.hpp"
#include "sim/plan/cursor.hpp"
#include "sim/plan/planner.hpp"
#include "tests/support/jobs.hpp"

// Jobs whose owners reported that overlap did not help them.

namespace stepcast {
namespace {

Job llama_8b() {
  return testing::job_from(R"(
model: {layers: 32, hidden: 4096, heads: 32, kv_heads: 8, ffn: 14336, vocab: 128256, seq: 8192, gated_mlp: true,
        bias: false, norm: rmsnorm, positions: rope, tied_embeddings: false}
cluster: {topology: dgx-h100, gpus: 64}
batch: {global: 128}
optimizer: {kind: megatron, overlap_grad_reduce: true, overlap_param_gather: true, grad_reduce_in_fp32: true}
)");
}

Job gpt_175b(const std::string& optimizer = "{kind: megatron, overlap_grad_reduce: true, overlap_param_gather: true}") {
  return testing::job_from(R"(
model: {layers: 96, hidden: 12288, heads: 96, vocab: 50257, vocab_multiple: 128, seq: 2048}
cluster: {topology: dgx-h100, gpus: 1024}
parallel: {tp: 4, pp: 8, vpp: 6, sequence_parallel: true, tp_overlap: true, p2p_overlap: true}
batch: {global: 2048}
env: {CUDA_DEVICE_MAX_CONNECTIONS: "1"}
optimizer: )" + optimizer);
}

/// The bytes of each reduce-scatter or all-gather that the optimizer issues on one rank.
std::vector<std::int64_t> bucket_bytes(const Job& job, int rank, Purpose purpose) {
  const Plan plan = make_plan(job, 8);
  const Program& program = plan.program_of(rank);
  std::vector<std::int64_t> sizes;
  Cursor cursor(plan, program, program.variants.back());
  while (const Operation* operation = cursor.next()) {
    const auto* call = std::get_if<Collective>(&operation->body);
    if (call == nullptr || operation->purpose != purpose || call->op == CollectiveOp::all_reduce) continue;
    sizes.push_back(call->elements * bytes_of(call->type));
  }
  return sizes;
}

double ring_gigabytes(const std::vector<std::int64_t>& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), 0.0) * 63 / 64 / 1e9;
}

double seconds_of(const Job& job) { return predict_step(job, Cluster(job.cluster)).seconds; }

TEST_CASE("one hardware queue changes none of Llama 3 8B's traffic") {
  const Job several_queues = llama_8b();
  Job one_queue = several_queues;
  one_queue.env.cuda_device_max_connections = 1;
  for (const Job& job : {several_queues, one_queue}) {
    const auto gradients = bucket_bytes(job, 0, Purpose::gradient_sync);
    CHECK(ring_gigabytes(gradients) == doctest::Approx(31.6).epsilon(0.002));
    CHECK(ring_gigabytes(bucket_bytes(job, 0, Purpose::weight_gather)) == doctest::Approx(15.8).epsilon(0.002));
    CHECK(gradients.front() >= 4 * 525'336'576LL);
  }
}

TEST_CASE("Llama 3 8B's default bucket is 64,000,000 elements, and its output layer is not split to fit") {
  CHECK(default_megatron_bucket_size(llama_8b()) == 64'000'000);
  CHECK(bucket_bytes(llama_8b(), 0, Purpose::gradient_sync).front() / 4 >= 525'336'576);
}

TEST_CASE("no forward kernel starts before the gather of its own weights ends") {
  // One bucket for each tensor, on a link so slow that every kernel has to wait.
  const Job job = testing::job_from(R"(
model:
  tensors: [{name: a, elements: 8388608, forward_us: 50}, {name: b, elements: 8388608, forward_us: 50},
            {name: c, elements: 8388608, forward_us: 50}]
cluster: {topology: dgx-a100, gpus: 16, nics_per_node: 1, nic_gbps: 10}
optimizer: {kind: megatron, overlap_grad_reduce: true, overlap_param_gather: true, bucket_size: 8388608}
)");
  const Timeline timeline = Simulator(job, Cluster(job.cluster)).trace(make_plan(job, 8));
  int pairs = 0;
  for (const Span& gather : timeline.spans) {
    if (gather.kind != SpanKind::transfer || gather.purpose != Purpose::weight_gather) continue;
    for (const Span& user : timeline.spans) {
      if (user.kind != SpanKind::kernel || user.purpose != Purpose::forward || user.index != gather.index) continue;
      CHECK(user.start >= gather.end);
      ++pairs;
    }
  }
  CHECK(pairs == 3);
}

TEST_CASE("the bucket size cuts only the first of GPT-3 175B's 48 chunks") {
  Job job = gpt_175b();
  job.batch.global = 256;
  CHECK(bucket_bytes(job, 0, Purpose::weight_gather).size() > 6);
  CHECK(bucket_bytes(job, 128, Purpose::weight_gather).size() == 6);
  job.optimizer.as<MegatronOptions>().bucket_size = 10'000'000'000;
  // The tied embedding keeps a bucket of its own.
  CHECK(bucket_bytes(job, 0, Purpose::weight_gather).size() == 7);
}

TEST_CASE("one hardware queue stalls Llama 3 8B's kernels where a reduction waits for the one before it") {
  Job several_queues = llama_8b();
  several_queues.cluster.nics_per_node = 2;
  Job one_queue = several_queues;
  one_queue.env.cuda_device_max_connections = 1;
  const StepPrediction several = predict_step(several_queues, Cluster(several_queues.cluster));
  const StepPrediction one = predict_step(one_queue, Cluster(one_queue.cluster));
  CHECK(several.queue_delays.empty());
  REQUIRE(!one.queue_delays.empty());
  CHECK(one.queue_delays.front().blocker == "gradients");
  CHECK(one.breakdown[Activity::exposed_gradient_sync] > 1.2 * several.breakdown[Activity::exposed_gradient_sync]);
  CHECK(one.seconds > several.seconds);
}

TEST_CASE("overlapping GPT-3 175B's weight gather gains a little") {
  Job job = gpt_175b();
  SUBCASE("with Megatron-core") { job.optimizer.as<MegatronOptions>().align_param_gather = true; }
  SUBCASE("with Apex") {
    job = gpt_175b(
        "{kind: nemo-adam, overlap_grad_sync: true, overlap_param_sync: true, contiguous_param_buffer: true, "
        "grad_sync_dtype: bf16}");
  }
  const double overlapped = seconds_of(job);
  for (const char* key :
       {"optimizer.overlap_param_gather", "optimizer.align_param_gather", "optimizer.overlap_param_sync"})
    set_option(job, key, false);
  const double gain = 1 - overlapped / seconds_of(job);
  CHECK(gain > 0.002);
  CHECK(gain < 0.03);
}

TEST_CASE("every stage starts its first gathers before it waits for an activation") {
  Job job = gpt_175b();
  job.batch.global = 256;
  job.optimizer.as<MegatronOptions>().align_param_gather = true;
  const Plan plan = make_plan(job, 8);
  const Program& last_stage = plan.programs.back();
  Cursor cursor(plan, last_stage, last_stage.variants.back());
  int gathers = 0;
  for (const Operation* next = cursor.next(); !std::holds_alternative<Transfer>(next->body); next = cursor.next()) {
    gathers += next->purpose == Purpose::weight_gather ? 1 : 0;
  }
  CHECK(gathers == 2);
}

TEST_CASE("unaligned, the first micro-batch waits for a gather at each of the 48 chunks in turn") {
  Job job = gpt_175b();
  const double unaligned = seconds_of(job);
  job.optimizer.as<MegatronOptions>().overlap_param_gather = false;
  const StepPrediction plain = predict_step(job, Cluster(job.cluster));
  // Without overlap the 8 stages gather at the same time, so about 7 stages' gathers are added.
  CHECK((unaligned - plain.seconds) / plain.breakdown[Activity::exposed_weight_gather] ==
        doctest::Approx(7).epsilon(0.15));
}

}  // namespace
}  // namespace stepcast
