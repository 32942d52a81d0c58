#include <doctest/doctest.h>

#include <thread>

#include "executor/library/trainer.hpp"
#include "executor/run/backend.hpp"
#include "sim/base/text.hpp"
#include "tests/executor/fake_gpu/fake.hpp"
#include "tests/executor/support/ranks.hpp"
#include "tests/executor/support/trials.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/variables.hpp"

namespace stepcast::executor {
namespace {

using namespace testing;

std::unique_ptr<Device> open_gpu(Network& network) { return open_device(Backend::cuda, network); }

struct OneWeight {
  std::vector<DistributedOptimizer::Parameter> parameters() {
    return {{"w", 1, &weight, &gradient, DistributedOptimizer::Type::fp32}};
  }

  float weight = 1;
  float gradient = 1;
};

TEST_CASE("a framework's calls keep CUDA's rules") {
  for (const int ranks : {1, 3}) CHECK(try_framework_on_threads(ranks, open_gpu) == "");
  CHECK(fake::totals().live_objects == 0);
  CHECK(fake::totals().broken_rules == 0);
}

TEST_CASE("a stalled collective is aborted while the caller waits outside the library, and the next call says so") {
  for (const char* graphs : {"training.cuda_graphs=false", "training.cuda_graphs=true"}) {
    INFO(graphs);
    std::atomic<int> stepped = 0;
    std::atomic<bool> released = false;
    const std::vector<std::string> errors = errors_on_ranks(2, [&](OwnedNetwork network) {
      const bool is_watched = network->rank() == 0;
      if (is_watched) network->set_timeout_seconds(1.5);
      OneWeight own;
      const DistributedOptimizer::Options options{.backend = DistributedOptimizer::Backend::cpu,
                                                  .settings = {graphs, "optimizer.bucket_cap_mb=0.001"}};
      DistributedOptimizer::Trainer trainer(own.parameters(), options, std::move(network), open_gpu);
      for (int step = 0; step < 3; ++step) trainer.step(nullptr);
      for (++stepped; stepped < 2;) std::this_thread::yield();
      if (!is_watched) return released.wait(false);
      // As a loop that reads its loss back: only the abort ends this wait.
      for (fake::totals().stalls = true; fake::totals().stalls;)
        std::this_thread::sleep_for(std::chrono::milliseconds(5));
      released = true;
      released.notify_all();
      trainer.step(nullptr);
    });
    check_mentions(errors[0], {"rank 0", "has stood for 1.5 s", "last collective: "});
    CHECK(fake::totals().live_objects == 0);
  }
}

TEST_CASE("the library gives NCCL the job's env, and refuses one that CUDA has already read otherwise") {
  const ScopedVariable channels("NCCL_MAX_NCHANNELS", "32");
  const ScopedVariable queues("CUDA_DEVICE_MAX_CONNECTIONS", "32");
  OneWeight own;
  const auto open = [&](const char* setting) {
    return DistributedOptimizer(own.parameters(), {.settings = {setting, "optimizer.bucket_cap_mb=0.001"}});
  };
  check_mentions(join(open("env.NCCL_MAX_NCHANNELS=4").warnings(), "\n"), {"NCCL_MAX_NCHANNELS is 4"});
  CHECK(std::string(std::getenv("NCCL_MAX_NCHANNELS")) == "4");
  check_mentions(input_error_of([&] { open("env.CUDA_DEVICE_MAX_CONNECTIONS=1"); }), {"CONNECTIONS=1", "export"});
  CHECK(open("env.CUDA_DEVICE_MAX_CONNECTIONS=32").status().steps == 0);
}

}  // namespace
}  // namespace stepcast::executor
