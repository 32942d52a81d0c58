#include "tuner/remedies.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <vector>

#include "sim/base/text.hpp"
#include "sim/base/units.hpp"
#include "sim/cluster/cluster.hpp"
#include "sim/job/descriptor.hpp"
#include "sim/job/hardware.hpp"
#include "sim/job/options.hpp"
#include "sim/job/validity.hpp"
#include "sim/plan/memory.hpp"
#include "sim/plan/planner.hpp"
#include "tuner/key_values.hpp"

namespace stepcast {
namespace {

using Edit = std::function<void(Job&)>;

std::vector<Edit> memory_saving_edits() {
  std::vector<Edit> list{
      [](Job& job) { job.batch.micro = 1; },
      [](Job& job) { job.training.recompute = Recompute::full; },
      [](Job& job) { job.training.flash_attention |= can_fuse_attention(job); },
      [](Job& job) { job.parallel.sequence_parallel = true; },
      [](Job& job) { set_option(job, "optimizer.grad_reduce_in_fp32", false); },
      [](Job& job) { set_option(job, "optimizer.grad_sync_dtype", name_of(job.training.model_type())); },
      [](Job& job) {
        set_option(job, "optimizer.kind", job.keys->first_kind_that(&OptimizerDescriptor::shards_weights).name);
      },
      [](Job& job) {
        job.cluster.gpus = std::min(2 * job.cluster.gpus, max_ranks);
        if (job.micro_batches() * job.batch.micro * job.data_parallel_size() != job.batch.global) job.batch.global *= 2;
      },
  };
  for (const int factor : {2, 4, 8}) {
    list.emplace_back([=](Job& job) { job.parallel.tp *= factor; });
    list.emplace_back([=](Job& job) { job.parallel.pp *= factor; });
    list.emplace_back([=](Job& job) { job.parallel.ep *= factor; });
  }
  return list;
}

std::optional<MemoryReport> memory_of(const Job& job) {
  try {
    const Cluster cluster(job.cluster);
    if (!is_valid(job, cluster.gpus_per_node())) return std::nullopt;
    return peak_memory(make_plan(job, cluster.gpus_per_node()), cluster);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

std::string largest_items(MemoryReport memory) {
  constexpr std::size_t most_items = 3;
  std::ranges::stable_sort(memory.items, std::greater{}, &MemoryLine::bytes);
  std::vector<std::string> parts;
  for (const MemoryLine& line : memory.items) {
    if (parts.size() == most_items || line.bytes == 0) break;
    std::ranges::replace(parts.emplace_back(fmt::format("{} {}", line.name, format_bytes(line.bytes))), '_', ' ');
  }
  return join(parts, ", ");
}

Remedy remedy_of(const Job& before, const Job& after, std::int64_t peak_bytes) {
  const auto& from = before.optimizer;
  const auto& to = after.optimizer;
  if (from.kind != to.kind) return {peak_bytes, {{"optimizer.kind", from.name(), to.name()}}};
  const std::vector<OptionChange> changes = changed_options(before, after);
  return {peak_bytes, changes, changes.front().key.starts_with("optimizer.grad_")};
}

std::string text_of(const Remedy& remedy) {
  std::vector<std::string> parts;
  parts.reserve(remedy.changes.size());
  for (const OptionChange& change : remedy.changes) parts.push_back(change.key + "=" + value_text(change.to));
  return join(parts, " ") + (remedy.changes_arithmetic ? ", which changes the arithmetic" : "");
}

}  // namespace

std::vector<Remedy> remedies_for(const Job& job, const FrameworkRules& rules) {
  constexpr double notable_share = 0.98;
  const double notable_bytes = notable_share * static_cast<double>(memory_of(job).value().peak_bytes);
  std::vector<Remedy> remedies;
  for (const Edit& edit : memory_saving_edits()) {
    Job edited = job;
    edit(edited);
    if (rules.follow_layout) rules.follow_layout(edited);
    // The rules are those of the user's own optimizer.
    if (edited.optimizer.kind == job.optimizer.kind && rules.broken_by(edited)) continue;
    const auto reduced = memory_of(edited);
    if (reduced && static_cast<double>(reduced->peak_bytes) < notable_bytes)
      remedies.push_back(remedy_of(job, edited, reduced->peak_bytes));
  }
  std::ranges::stable_sort(remedies, {}, &Remedy::peak_bytes);
  return remedies;
}

std::string describe_shortfall(const Job& leanest, const std::vector<Remedy>& remedies, std::int64_t memory_bytes) {
  const MemoryReport memory = memory_of(leanest).value();
  std::string text = fmt::format("no setting fits in {}. The smallest need is {}: {}.", format_bytes(memory_bytes),
                                 format_bytes(memory.peak_bytes), largest_items(memory));
  if (!remedies.empty()) text += " Each of these alone would reduce it:";
  for (const Remedy& remedy : remedies) {
    text += fmt::format("\n  {:>11}  {}{}", format_bytes(remedy.peak_bytes), text_of(remedy),
                        remedy.peak_bytes > memory_bytes        ? ""
                        : leanest.model.has_known_activations() ? "  (fits)"
                                                                : "  (may fit)");
  }
  if (leanest.model.is_transformer())
    text += "\n`--also layout` searches the layout, micro-batch and recomputation together.";
  return text;
}

}  // namespace stepcast
