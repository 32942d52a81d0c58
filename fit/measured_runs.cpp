#include "fit/measured_runs.hpp"

#include <cmath>
#include <utility>

#include "sim/base/document.hpp"
#include "sim/base/files.hpp"
#include "sim/engine/simulator.hpp"
#include "sim/job/resolve.hpp"
#include "sim/plan/planner.hpp"

namespace stepcast::fit {
namespace {

std::string text_of(const Value& object, std::string_view key) {
  const Value* member = object.find(key);
  const auto* text = member != nullptr ? member->get_if<std::string>() : nullptr;
  return text != nullptr ? *text : "";
}

}  // namespace

double MeasuredRun::log_error(const CostConstants& constants) const {
  return std::log(Simulator(job, cluster, {.constants = constants}).predict(plan).seconds / seconds);
}

std::vector<MeasuredRun> read_measured_runs(const std::filesystem::path& file) {
  const Value document = parse_json(read_text_file(file), file.string());
  const auto* entries = document.at("cases").get_if<Value::List>();
  if (entries == nullptr) throw InputError({file.string()}, "`cases` must be a list of runs");
  std::vector<MeasuredRun> runs;
  for (const Value& entry : *entries) {
    Notes notes;
    Job job = resolve(draft_of_job_file(entry.at("job"), file.string()), notes);
    Cluster cluster(job.cluster);
    Plan plan = make_plan(job, cluster.gpus_per_node());
    runs.push_back({text_of(entry, "id"), text_of(entry, "family"), text_of(entry, "rivals"),
                    entry.at("seconds").number(), std::move(job), std::move(cluster), std::move(plan)});
  }
  return runs;
}

}  // namespace stepcast::fit
