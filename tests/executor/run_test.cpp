#include "executor/run/run.hpp"

#include <doctest/doctest.h>
#include <fmt/core.h>

#include <cstdlib>
#include <limits>
#include <new>

#include "executor/cpu/cpu_device.hpp"
#include "executor/network/thread_network.hpp"
#include "sim/base/text.hpp"
#include "sim/cluster/cluster.hpp"
#include "sim/optimizers/adam/adam.hpp"
#include "sim/plan/memory.hpp"
#include "tests/executor/support/comparison.hpp"
#include "tests/executor/support/ranks.hpp"
#include "tests/executor/support/tensor_files.hpp"
#include "tests/executor/support/trials.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/paths.hpp"

namespace {
thread_local std::int64_t allocations = 0;
}

void* operator new(std::size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes + 1)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }

namespace stepcast::executor {
namespace {

using namespace testing;

std::string two_tensors(std::string_view kind, int loss_scale = 1) {
  return fmt::format(
      "{{model: {{tensors: [{{name: a, elements: 2}}, {{name: b, elements: 1}}]}}, training: {{loss_scale: {}}},"
      " optimizer: {{kind: {}, lr: 0.1, eps: 0.25, max_grad_norm: 0.5}}}}",
      loss_scale, kind);
}

Tensors gradients_for(int steps, int ranks) {
  Tensors gradients;
  for (int step = 0; step < steps; ++step) {
    for (int rank = 0; rank < ranks; ++rank) {
      gradients[fmt::format("step{}/rank{}/a", step, rank)] = {1, static_cast<float>(rank - step)};
      gradients[fmt::format("step{}/rank{}/b", step, rank)] = {0.5};
    }
  }
  return gradients;
}

TEST_CASE("the CPU's collectives are exact on any number of ranks") {
  for (const int ranks : {1, 2, 3, 7}) {
    on_cpu_ranks(ranks, [](Network& network, Device& device) { throw_any({try_collectives(network, device)}); });
  }
}

TEST_CASE("one infinity on one rank skips the step on all, changes no bit, and the next step updates") {
  const ScratchFolder scratch;
  const std::filesystem::path saved = scratch.path() / "saved";
  Tensors gradients = gradients_for(3, 3);
  gradients["step1/rank2/b"] = {std::numeric_limits<float>::infinity()};
  const auto file = scratch.write("gradients", file_of(gradients));
  for (const char* kind : {"lamb", "adam, bucket_cap_mb: 0.01", "adam-2022, bucket_cap_mb: 0.01",
                           "nemo-adam, bucket_cap_mb: 0.01", "megatron", "ddp", "fsdp"}) {
    INFO(std::string(kind));
    const auto after = [&](int steps, int loss_scale) {
      const RunReport report =
          run_on_cpu(planned(two_tensors(kind, loss_scale), 3), {.steps = steps, .gradients = file, .save = saved});
      CHECK(report.skipped_steps == (steps > 1 ? 1 : 0));
      CHECK(report.timed_steps == 1);
      return tensors_in(saved);
    };
    CHECK(after(2, 1) == after(1, 1));
    CHECK(after(3, 1).at("param/b") != after(2, 1).at("param/b"));
    CHECK(after(3, 65536) == after(3, 1));
  }
}

TEST_CASE("a missing gradient counts as zeros with a warning, and a missing rank or step is an error") {
  const ScratchFolder scratch;
  const LocalJob local = planned(two_tensors("lamb"), 2);
  Tensors gradients = gradients_for(2, 2);
  gradients["step1/rank0/a"] = {0, 0};
  run_on_cpu(local,
             {.steps = 2, .gradients = scratch.write("zeros", file_of(gradients)), .save = scratch.path() / "one"});
  gradients.erase("step1/rank0/a");
  RunOptions options{
      .steps = 2, .gradients = scratch.write("missing", file_of(gradients)), .save = scratch.path() / "other"};
  run_on_cpu(local, options);
  CHECK(same_bytes(scratch.path() / "one", scratch.path() / "other"));
  check_mentions(check_files(local.plan, options, true).at(0), {"step1/rank0/a", "zeros"});

  check_mentions(input_error_of([&] { check_files(planned(two_tensors("lamb"), 3).plan, options, true); }),
                 {"rank 2 in step 0"});
  options.steps = 3;
  check_mentions(input_error_of([&] { check_files(local.plan, options, true); }), {"missing", "step 2", "--steps"});
}

TEST_CASE("weights come from 16-bit tensors of any shape, and from a checkpoint's") {
  const ScratchFolder scratch;
  std::string header = R"({"a": {"dtype": "BF16", "shape": [1, 2], "data_offsets": [2, 6]},
                           "b": {"dtype": "F16", "shape": [], "data_offsets": [0, 2]}})";
  header.resize(200, ' ');
  const auto weights =
      scratch.write("weights", std::string("\xc8\0\0\0\0\0\0\0", 8) + header + std::string("\0\x3c\0\x40\x40\xc0", 6));
  const LocalJob local = planned(two_tensors("ddp"), 2);
  run_on_cpu(local, {.steps = 0, .weights = weights, .save = scratch.path() / "first"});
  CHECK(tensors_in(scratch.path() / "first").at("param/a") == std::vector<float>{2, -3});
  CHECK(tensors_in(scratch.path() / "first").at("param/b") == std::vector<float>{1});
  run_on_cpu(local, {.steps = 0, .weights = scratch.path() / "first", .save = scratch.path() / "second"});
  CHECK(same_bytes(scratch.path() / "first", scratch.path() / "second"));
}

TEST_CASE("the executor allocates the memory that the plan predicts") {
  for (unsigned seed = 0; seed < 30; ++seed) {
    LocalJob local = random_executed_job(seed, seed % 5 == 0 ? 4 : 2, seed % 5 == 0);
    std::int64_t predicted = 0;
    for (const MemoryLine& line :
         itemise_memory(local.plan, local.plan.programs.front(), Cluster(local.job.cluster)).items) {
      if (line.name != "activations" && line.name != "communicators") predicted += line.bytes;
    }
    CHECK(run_on_cpu(local, {.steps = 0}).buffer_bytes == predicted);
  }
}

TEST_CASE("a job that does not fit is refused before anything is allocated, with its need itemised") {
  const LocalJob local =
      planned("{model: {tensors: [{name: a, elements: 1099511627776}]}, optimizer: {kind: lamb}}", 2);
  CHECK_THROWS_WITH(run_on_cpu(local, {}), doctest::Contains("out of memory"));
  CHECK_THROWS_WITH(run_on_cpu(local, {}), doctest::Contains("2.00 TiB  first moments"));
}

TEST_CASE("a steady step allocates nothing on the host") {
  for (unsigned seed = 0; seed < 12; ++seed) {
    const LocalJob local = random_executed_job(seed, 1);
    const auto network = make_lone_network();
    std::array<std::int64_t, 5> counts{};
    run_job(local, {.steps = 4, .with_load = false, .on_step = [&](std::int64_t done) { counts[done] = allocations; }},
            *network, *open_cpu_device(*network));
    CHECK(counts[4] == counts[1]);
  }
}

TEST_CASE("ranks with different plans or flags all refuse to start") {
  const std::array jobs{planned(small_job("kind: adam, bucket_cap_mb: 0.002"), 3),
                        planned(small_job("kind: adam, bucket_cap_mb: 0.003"), 3)};
  for (const bool other_plan : {true, false}) {
    for (const std::string& error : errors_on_ranks(3, [&](OwnedNetwork network) {
           const bool odd = network->rank() == 2;
           run_job(jobs[odd && other_plan], {.steps = odd && !other_plan ? 2 : 1}, *network,
                   *open_cpu_device(*network));
         })) {
      check_mentions(error, {"rank 2 holds another plan"});
    }
  }
}

TEST_CASE("two ranks that issue two collectives in opposite orders time out, and each names its own") {
  std::array<std::string, 2> last;
  std::atomic<int> failed = 0;
  errors_on_ranks(2, [&](OwnedNetwork network) {
    const auto device = open_cpu_device(*network);
    network->set_timeout_seconds(0.05);
    void* data = device->allocate(8, false);
    std::vector<PreparedExchange> exchanges;
    for (const int id : {0, 1}) {
      const CollectiveCall call{.elements = 2, .input = data, .output = data};
      exchanges.push_back(device->prepare({fmt::format("call {}", id), device->add_team({id, {0, 2, 1}}), {call}}));
    }
    device->exchange(exchanges[network->rank()], Stream::main);
    device->exchange(exchanges[1 - network->rank()], Stream::main);
    try {
      device->finish_all();
    } catch (const MachineError& error) {
      last[network->rank()] = device->last_collective() + ": " + error.what();
    }
    ++failed;
    failed.notify_all();
    failed.wait(1);
  });
  CHECK(last[0].starts_with("call 0: waited 0.05 s"));
  CHECK(last[1].starts_with("call 1: waited 0.05 s"));
}

TEST_CASE("a job for other GPUs keeps its micro-batches, and its groups shrink to common divisors") {
  const std::string job = R"(
model: {layers: 8, hidden: 32, heads: 8, vocab: 64, seq: 16}
cluster: {topology: dgx-a100, gpus: 96}
parallel: {tp: 2, pp: 4, vpp: 2, sequence_parallel: true}
batch: {micro: 2, global: 192}
optimizer: {kind: adam, distributed_size: 6})";
  const LocalJob four = planned(job, 4);
  CHECK(std::array{four.job.parallel.tp, four.job.parallel.pp, four.job.parallel.vpp} == std::array{2, 2, 4});
  CHECK(four.job.micro_batches() == 8);
  check_mentions(join(four.notes.warnings, "\n"), {"96 GPUs", "4 ranks", "parallel.pp 4 -> 2"});
  const LocalJob nine = planned(job, 9);
  CHECK(nine.job.optimizer.as<ApexOptions>().distributed_size == 3);
  CHECK(nine.job.micro_batches() == 8);
  CHECK(nine.job.training.software == Software::native);
}

}  // namespace
}  // namespace stepcast::executor
