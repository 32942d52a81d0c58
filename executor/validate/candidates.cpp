#include "executor/validate/candidates.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "sim/base/document.hpp"
#include "sim/cluster/calibration.hpp"
#include "sim/engine/simulator.hpp"
#include "sim/plan/planner.hpp"
#include "tuner/standards.hpp"

namespace stepcast::executor {
namespace {

/// Settings whose predictions are closer than this differ in nothing that a measurement could show.
constexpr double least_gap = 1e-3;
/// A poor setting is clearly slower, and still quick to measure.
constexpr double least_poor_slowdown = 1.02;
constexpr double most_poor_slowdown = 3;

Job job_of(Job job, const Trial& trial) {
  for (const OptionChange& change : trial.changes) set_option(job, change.key, change.to);
  return job;
}

bool meets_new_defect(const Plan& plan, const Plan& own) {
  return std::ranges::any_of(plan.defects, [&](const UpstreamDefect& defect) {
    return std::ranges::find(own.defects, defect.id, &UpstreamDefect::id) == own.defects.end();
  });
}

/// Under the job's own software, for which it may be recommended, or as the executor runs it.
bool can_hang(Job job, const Cluster& cluster) {
  const Gpu& gpu = cluster.gpu();
  const bool has_sms = !gpu.calibration || !gpu.calibration->is_cpu;
  try {
    if (predict_step(job, cluster).peak_collective_sms > gpu.sm_count && has_sms) return true;
  } catch (const CheckFailure&) {
    return true;
  }
  return std::exchange(job.training.software, Software::native) != Software::native &&
         can_hang(std::move(job), cluster);
}

}  // namespace

TuneOptions with_fixed_environment(TuneOptions options) {
  options.space.can_set = [own = options.space.can_set](const std::string& key) {
    return !key.starts_with("env.") && (!own || own(key));
  };
  return options;
}

std::vector<Contender> choose_contenders(Tuner& tuner, const Tuning& tuning, const Cluster& cluster, int fastest,
                                         bool with_poor) {
  const Job& job = tuning.baseline.job;
  const Plan own = make_plan(job, cluster.gpus_per_node());
  const Standards standards(tuner.outlook().memory_bytes, {.valid = true, .peak_bytes = tuning.baseline.peak_bytes});
  // Where nothing with a margin fits, the tuner too recommends what is left.
  const auto has_room = [&](const Trial& trial) {
    return standards.has_margin({.valid = true, .peak_bytes = trial.peak_bytes}) ||
           trial.peak_bytes <= tuning.recommended.peak_bytes;
  };
  std::vector<Trial> trials = tuner.trials();
  std::erase_if(trials, [&](const Trial& trial) { return trial.changes.empty() || !has_room(trial); });
  std::ranges::stable_sort(trials, {},
                           [](const Trial& trial) { return std::pair(trial.step_seconds, trial.changes.size()); });

  std::vector<Contender> chosen{{"baseline", job}};
  double slowest = 0;
  for (const Trial& trial : trials) {
    if (std::ssize(chosen) > fastest || trial.step_seconds < slowest * (1 + least_gap)) continue;
    if (std::abs(trial.step_seconds / tuning.baseline.step_seconds - 1) < least_gap) continue;
    if (meets_new_defect(make_plan(job_of(job, trial), cluster.gpus_per_node()), own)) continue;
    if (can_hang(job_of(job, trial), cluster)) continue;
    const bool wins = chosen.size() == 1 && trial.step_seconds < tuning.baseline.step_seconds;
    chosen.push_back({wins ? "winner" : "runner-up", job_of(job, trial)});
    slowest = trial.step_seconds;
  }
  for (auto trial = trials.rbegin(); with_poor && trial != trials.rend(); ++trial) {
    if (trial->step_seconds <= least_poor_slowdown * std::max(slowest, tuning.baseline.step_seconds)) break;
    if (trial->step_seconds > most_poor_slowdown * tuning.best.step_seconds || can_hang(job_of(job, *trial), cluster))
      continue;
    chosen.push_back({"poor", job_of(job, *trial)});
    break;
  }
  return chosen;
}

std::vector<Contender> shared_contenders(Network& network, const Job& job,
                                         const std::function<std::vector<Contender>()>& choose) {
  Value::List list;
  together(network, [&] {
    if (network.rank() > 0) return;
    for (const Contender& contender : choose()) {
      Value changes = Value::Object{};
      for (const auto& [key, from, to] : changed_options(job, contender.job)) changes[key] = to;
      list.emplace_back(Value::Object{{"role", contender.role}, {"changes", changes}});
    }
  });
  const Value shared = parse_json(broadcast(network, to_json(list)), "rank 0's candidates");
  std::vector<Contender> contenders;
  for (const Value& entry : *shared.get_if<Value::List>()) {
    contenders.push_back({plain_text(entry.at("role")), job});
    for (const auto& [key, value] : *entry.at("changes").get_if<Value::Object>())
      set_option(contenders.back().job, key, value);
  }
  return contenders;
}

}  // namespace stepcast::executor
