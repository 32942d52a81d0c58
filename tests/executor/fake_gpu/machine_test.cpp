#include <doctest/doctest.h>
#include <sched.h>

#include <array>

#include "executor/device/host.hpp"
#include "executor/measure/calibrate.hpp"
#include "executor/run/placement.hpp"
#include "executor/validate/contest.hpp"
#include "tests/executor/fake_gpu/fake.hpp"
#include "tests/executor/support/ranks.hpp"
#include "tests/executor/support/trials.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/jobs.hpp"

namespace stepcast::executor {
namespace {

using namespace testing;

/// Each letter of `hosts` is the host of one rank.
std::vector<std::string> errors_on_hosts(std::string_view hosts, const std::function<void(OwnedNetwork&)>& work) {
  return errors_on_ranks(static_cast<int>(hosts.size()), [&](OwnedNetwork network) {
    fake::this_rank().host = hosts.substr(network->rank(), 1);
    work(network);
  });
}

void calibrate_gpus(OwnedNetwork& network) {
  Notes notes;
  calibrate_machine({*network, Backend::cuda}, {}, notes);
}

TEST_CASE("an old NCCL, or a GPU without kernels, on one rank is refused by name on all") {
  for (const bool old_nccl : {true, false}) {
    for (const std::string& error : errors_on_hosts("aa", [&](OwnedNetwork& network) {
           if (network->rank() == 1 && old_nccl) fake::this_rank().nccl_version = 21805;
           if (network->rank() == 1 && !old_nccl) fake::this_rank().architecture = 70;
           open_device(Backend::cuda, *network);
         })) {
      if (old_nccl) check_mentions(error, {"NCCL 2.18.5", "2.26"});
      if (!old_nccl) check_mentions(error, {"fake GPU is sm_70", "-DCMAKE_CUDA_ARCHITECTURES=70 and CUDA 12"});
    }
  }
}

TEST_CASE("ranks that were dealt to the hosts in turn are renumbered host by host, and their collectives hold") {
  std::array<int, 6> numbers{};
  throw_any(errors_on_hosts("bacbac", [&](OwnedNetwork& network) {
    int& number = numbers[network->rank()];
    check_mentions(input_error_of([&] { ranks_per_host(*network); }), {"in turn"});
    number_by_host(network);
    number = network->rank();
    CHECK(ranks_per_host(*network) == 2);
    CHECK(try_collectives(*network, *open_device(Backend::cuda, *network)) == "");
  }));
  CHECK(numbers == std::array{0, 2, 4, 1, 3, 5});
}

TEST_CASE("calibrate refuses hosts with different numbers of ranks") {
  for (const std::string& error : errors_on_hosts("aabbbb", calibrate_gpus))
    check_mentions(error, {"a runs 2", "b runs 4"});
}

TEST_CASE("GPU ranks that are bound to one core measure nothing") {
  for (const std::string& error : errors_on_hosts("aa", [core = allowed_cores().front()](OwnedNetwork& network) {
         cpu_set_t only{};
         CPU_SET(core, &only);
         sched_setaffinity(0, sizeof only, &only);
         calibrate_gpus(network);
       })) {
    check_mentions(error, {"share a core"});
  }
}

TEST_CASE("GPUs on two hosts are not judged against a prediction for one, which follows them instead") {
  JobDraft draft = draft_from(small_job("kind: ddp") + "\ncluster: {topology: dgx-a100, gpus: 2}");
  const Job job = plan_locally(draft, 2, 2).job;
  for (const std::string& error : errors_on_hosts("ab", [&](OwnedNetwork& network) {
         hold_contest({*network, Backend::cuda}, Cluster(job.cluster), {{"baseline", job}}, {});
       })) {
    check_mentions(error, {"each node runs 1", "cluster.gpus_per_node=1"});
  }
  follow_placement(draft, 1);
  const Cluster followed(plan_locally(draft, 2, 2).job.cluster);
  CHECK(followed.nodes() == 2);
  throw_any(errors_on_hosts("ab", [&](OwnedNetwork& network) { require_placement(*network, followed); }));
}

}  // namespace
}  // namespace stepcast::executor
