#include "executor/measure/probes.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "sim/base/document.hpp"
#include "sim/base/units.hpp"
#include "sim/job/descriptor.hpp"
#include "sim/job/resolve.hpp"
#include "sim/plan/workload.hpp"

namespace stepcast::executor {
namespace {

/// Enough that the layers outweigh the head, and few enough that the driver queues a whole pass twice.
constexpr int pass_layers = 6;

int longest_run_of(const Workload& workload, int block) {
  int longest = 1;
  for (const Stage& stage : workload.stages) {
    for (const Call& call : stage.schedule) longest = call.block == block ? std::max(longest, call.repeat) : longest;
  }
  return longest;
}

Job job_of(const std::string& yaml) {
  Notes ignored;
  Job job = resolve(draft_of_job_file(parse_yaml(yaml, "a probe"), "a probe"), ignored, {.topology = false});
  job.training.software = Software::native;
  return job;
}

Job optimizer_probe(std::string_view kind, const Probe& probe, int ranks) {
  std::string tensors;
  for (int index = 0; index < 4; ++index)
    tensors += fmt::format("{{name: t{}, elements: {}}},", index, probe.elements / 4);
  return job_of(
      fmt::format("model: {{tensors: [{}]}}\ncluster: {{gpus: {}}}\ntraining: {{precision: {}}}\n"
                  "optimizer: {{kind: {}, max_grad_norm: 1, {}}}",
                  tensors, ranks, probe.precision, kind, probe.options));
}

}  // namespace

std::vector<Job> transformer_probes(Backend backend) {
  std::vector<Job> probes;
  const auto add = [&](std::initializer_list<int> widths, std::initializer_list<std::pair<int, int>> batches,
                       std::string_view precision = "bf16", bool causal = true) {
    for (const int hidden : widths) {
      for (const auto& [micro, seq] : batches) {
        probes.push_back(
            job_of(fmt::format("model: {{layers: {}, hidden: {}, heads: {}, vocab: {}, seq: {}, causal: {}}}\n"
                               "cluster: {{gpus: 1}}\nbatch: {{micro: {}, global: {}}}\ntraining: {{precision: {}}}",
                               pass_layers, hidden, hidden / (hidden > 1024 ? 128 : 64),
                               backend == Backend::cpu ? 2048 : 32768, seq, causal, micro, 2 * micro, precision)));
      }
    }
  };
  if (backend == Backend::cpu) {
    add({128, 256, 512}, {{1, 64}, {2, 128}, {4, 256}});
    return probes;
  }
  add({256, 512}, {{1, 128}, {4, 512}});
  add({768, 1536}, {{4, 128}, {8, 512}, {64, 256}}, "fp16", false);
  add({1024, 2048, 4096}, {{1, 512}, {1, 2048}, {4, 1024}, {16, 512}, {4, 4096}});
  add({8192}, {{1, 1024}, {1, 4096}});
  add({2048, 4096}, {{1, 2048}, {2, 4096}}, "fp8");
  return probes;
}

std::vector<Job> optimizer_probes(Backend backend, int ranks) {
  std::vector<Job> probes;
  const std::int64_t most = backend == Backend::cpu ? 16 * mebibyte : 256 * mebibyte;
  for (std::int64_t elements = most; elements >= mebibyte / 16; elements /= 4) {
    // A job has many small buckets or none, so they do not stay in a GPU's cache.
    const std::int64_t finer = backend == Backend::cpu ? 1 : std::clamp<std::int64_t>(most / 4 / elements, 1, 64);
    // With at most two owners, shards stay large on any number of ranks.
    const ProbeScale scale{elements, finer, std::gcd(ranks, 2), backend == Backend::cpu, elements == most};
    for (const OptimizerDescriptor* kind : built_in_keys().kinds()) {
      if (kind->probes == nullptr) continue;
      for (const Probe& probe : kind->probes(scale)) probes.push_back(optimizer_probe(kind->name, probe, ranks));
    }
  }
  return probes;
}

ModelPass model_pass(Job job) {
  job.training.software = Software::native;
  const auto workload = build_workload(job);
  ModelPass pass;
  for (int index = 0; const Block& block : workload->blocks) {
    const std::size_t first = pass.works.size();
    for (const Operation& operation : block.operations) {
      const auto* kernel = std::get_if<Kernel>(&operation.body);
      if (kernel != nullptr && !std::holds_alternative<TimedWork>(kernel->work)) pass.works.push_back(kernel->work);
    }
    for (int turn = std::min(longest_run_of(*workload, index++), pass_layers); turn > 0; --turn) {
      for (std::size_t work = first; work < pass.works.size(); ++work) pass.order.push_back(work);
    }
  }
  return pass;
}

LoadNeeds needs_for(std::span<const Work> works, std::int64_t traffic_bytes) {
  LoadNeeds needs{.traffic_bytes = traffic_bytes};
  for (const Work& work : works) needs.works.push_back(&work);
  return needs;
}

}  // namespace stepcast::executor
