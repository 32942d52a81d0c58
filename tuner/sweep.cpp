#include "tuner/sweep.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>

#include "sim/analysis/dense_rival.hpp"
#include "sim/engine/simulator.hpp"
#include "sim/job/options.hpp"
#include "sim/job/resolve.hpp"
#include "sim/job/validity.hpp"
#include "sim/plan/memory.hpp"
#include "sim/plan/planner.hpp"
#include "sim/plan/sparse/layout.hpp"
#include "tuner/evaluator.hpp"
#include "tuner/standards.hpp"

namespace stepcast {
namespace {

constexpr std::size_t most_rows = 20'000;

void require_sweepable(const std::vector<KeyValues>& keys) {
  const Origin origin{"--over"};
  if (keys.empty() || keys.size() > 2) {
    throw InputError(origin, "give one or two keys, as in --over optimizer.bucket_cap_mb=25,100,400");
  }
  if (keys.size() == 1) return;
  if (keys[0].key == keys[1].key) throw InputError(origin, keys[0].key + " comes twice; list all its values at once");
  if (keys[0].values.size() * keys[1].values.size() > most_rows) {
    throw InputError(origin, fmt::format("the two keys make more than {} combinations; give fewer values", most_rows));
  }
}

/// Fills in the row, and returns its job if it has one.
std::optional<Job> simulate_row(const JobDraft& draft, SweepRow& row) {
  try {
    Notes notes;
    Job job = resolve(draft, notes);
    const Cluster cluster(job.cluster);
    require_valid(job, draft, cluster.gpus_per_node());
    const Plan plan = make_plan(job, cluster.gpus_per_node());
    add_plan_notes(plan, notes);
    row.step = Simulator(job, cluster).predict(plan);
    row.samples_per_second = row.step.seconds > 0 ? static_cast<double>(job.batch.global) / row.step.seconds : 0;
    const MemoryReport memory = peak_memory(plan, cluster);
    row.peak_bytes = memory.peak_bytes;
    row.fits = memory.fits();
    row.counts_activations = memory.counts_activations;
    if (const auto& sparse = plan.programs.front().sparse;
        sparse && sparse->options.effective_scheme() != SparseScheme::dense) {
      row.dense_seconds = dense_step_seconds(job, cluster);
    }
    row.warnings = std::move(notes.warnings);
    return job;
  } catch (const InputError& error) {
    row.problem = error.what();
  } catch (const CheckFailure& failure) {
    row.problem = failure.what();
  }
  return std::nullopt;
}

void mark_best(Sweep& sweep) {
  for (int index = 0; index < std::ssize(sweep.rows); ++index) {
    const SweepRow& row = sweep.rows[index];
    if (row.fits && (!sweep.best_row || row.samples_per_second > sweep.rows[*sweep.best_row].samples_per_second)) {
      sweep.best_row = index;
    }
  }
  for (SweepRow& row : sweep.rows) {
    row.near_best =
        row.fits && (1 + tie_share) * row.samples_per_second >= sweep.rows[*sweep.best_row].samples_per_second;
  }
}

void find_crossovers(Sweep& sweep) {
  const auto wins = [&](int row) { return sweep.rows[row].step.seconds < *sweep.rows[row].dense_seconds; };
  for (int key = 0; key < std::ssize(sweep.keys); ++key) {
    const std::vector<Value>& values = sweep.keys[key].values;
    if (values.front().get_if<std::string>() != nullptr) continue;  // Names have no order.
    const int stride = key + 1 < std::ssize(sweep.keys) ? static_cast<int>(sweep.keys.back().values.size()) : 1;
    for (int to = 0; to < std::ssize(sweep.rows); ++to) {
      if (to / stride % values.size() == 0) continue;
      const int from = to - stride;
      if (sweep.rows[from].dense_seconds && sweep.rows[to].dense_seconds && wins(from) != wins(to)) {
        sweep.crossovers.push_back({key, from, to, wins(to)});
      }
    }
  }
}

}  // namespace

Sweep run_sweep(const JobDraft& draft, std::vector<KeyValues> keys, int threads,
                const std::function<void(std::int64_t, std::int64_t)>& progress) {
  require_sweepable(keys);
  Sweep sweep{.keys = std::move(keys)};
  for (const Value& first : sweep.keys.front().values) {
    if (sweep.keys.size() == 1) sweep.rows.push_back({{first}});
    for (std::size_t second = 0; sweep.keys.size() == 2 && second < sweep.keys[1].values.size(); ++second) {
      sweep.rows.push_back({{first, sweep.keys[1].values[second]}});
    }
  }
  SweepRow current{.is_current = true};
  const std::optional<Job> own = simulate_row(draft, current);
  if (own) {
    for (const KeyValues& key : sweep.keys) current.values.push_back(get_option(*own, key.key));
    sweep.current = std::move(current);
  }

  std::atomic<std::int64_t> done = 0;
  parallel_for(sweep.rows.size(), threads > 0 ? threads : available_threads(), [&](std::size_t index, int) {
    SweepRow& row = sweep.rows[index];
    JobDraft changed = draft;
    for (std::size_t key = 0; key < sweep.keys.size(); ++key)
      changed.merge(draft_of({sweep.keys[key].key, row.values[key], {"--over"}}));
    const std::optional<Job> job = simulate_row(changed, row);
    row.is_current = job && own && std::ranges::all_of(sweep.keys, [&](const KeyValues& key) {
                       return get_option(*job, key.key) == get_option(*own, key.key);
                     });
    if (progress) progress(++done, std::ssize(sweep.rows));
  });
  if (std::ranges::none_of(sweep.rows, &SweepRow::is_valid)) throw InputError(sweep.rows.front().problem);
  mark_best(sweep);
  find_crossovers(sweep);
  return sweep;
}

}  // namespace stepcast
