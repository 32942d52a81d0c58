// The arguments of Apex's optimizers and of PyTorch's DistributedDataParallel, in the user's own training loop.

#include <fmt/core.h>

#include "sim/base/document.hpp"
#include "sim/formats/format.hpp"
#include "sim/job/keys.hpp"

namespace stepcast::formats {
namespace {

std::string python_text(const Value& value) {
  if (const auto* flag = value.get_if<bool>()) return *flag ? "True" : "False";
  if (value == Value("fp32")) return "torch.float32";
  if (value == Value("fp16")) return "torch.float16";
  if (value == Value("bf16")) return "torch.bfloat16";
  return value.is_null() ? "None" : to_json(value);
}

/// Apex takes two process groups where a job has a size.
void spell_process_groups(const Job& job, Spellings& out) {
  const int size = static_cast<int>(get_option(job, "optimizer.distributed_size").number());
  const bool whole = size == 0 || size == job.replica_count();
  const std::string shards = fmt::format("torch.distributed.new_subgroups({})[0]", size);
  const std::string copies =
      fmt::format("torch.distributed.new_subgroups_by_enumeration([list(range(i, {0}, {1})) for i in range({1})])[0]",
                  job.cluster.gpus, size);
  out.push_back({"optimizer.distributed_size", "distributed_process_group", whole ? "None" : shards});
  out.push_back({"optimizer.distributed_size", "redundant_process_group", whole ? "None" : copies});
}

/// The job's keys are Apex's own names.
void spell_apex(const Job& job, const LaunchFile&, Spellings& out) {
  for (const JobKey& key : job_keys()) {
    if (key.section() == "optimizer" && key.applies_to(job) && !is_listed(key.short_name(), "kind distributed_size"))
      out.push_back({key.name, std::string(key.short_name()), python_text(key.field.write(job))});
  }
  // Under model parallelism the groups depend on the user's own rank layout.
  if (!has_kind(job, "lamb") && job.replica_count() == job.cluster.gpus) spell_process_groups(job, out);
}

std::string_view target(const Job& job) {
  if (has_kind(job, "ddp")) return "DistributedDataParallel arguments";
  return has_kind(job, "lamb") ? "DistributedFusedLAMB arguments" : "DistributedFusedAdam arguments";
}

void write(const Spelling& wanted, const LaunchFile&, FrameworkChange& change) {
  change.add.push_back(wanted.name + "=" + plain_text(wanted.value));
}

}  // namespace

Format constructor_format() {
  static const Table table{.both_ways = {{"bucket_cap_mb", "optimizer.bucket_cap_mb", {}, "ddp"},
                                         {.kinds = "lamb adam adam-2022", .spell = spell_apex}}};
  // Without a name, it is home to every optimizer that names no framework.
  return {.table = &table, .target = target, .write = write};
}

}  // namespace stepcast::formats
