#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "sim/engine/prediction.hpp"
#include "sim/job/draft.hpp"
#include "tuner/key_values.hpp"

namespace stepcast {

struct SweepRow {
  std::vector<Value> values;  ///< One for each key.
  std::string problem;        ///< Why these values make no job; then nothing else is set.
  bool is_current = false;    ///< It is the user's own job.
  StepPrediction step;
  double samples_per_second = 0;
  std::int64_t peak_bytes = 0;
  bool fits = false;
  bool counts_activations = true;       ///< Otherwise a row that `fits` may still not.
  bool near_best = false;               ///< It fits, and is within 1% of the most samples a second.
  std::optional<double> dense_seconds;  ///< For a sparse scheme, the same job with a dense all-reduce.
  std::vector<std::string> warnings;

  bool is_valid() const { return problem.empty(); }
};

/// Where a sparse scheme and dense change places along one key, between two neighbouring rows.
struct Crossover {
  int key = 0;
  int from_row = 0;
  int to_row = 0;
  bool sparse_wins = false;  ///< At `to_row`.
};

struct Sweep {
  std::vector<KeyValues> keys;
  std::vector<SweepRow> rows;       ///< The last key changes fastest.
  std::optional<SweepRow> current;  ///< The user's own values, if they make a job.
  std::optional<int> best_row;      ///< Nothing where none fits.
  std::vector<Crossover> crossovers;
};

/// Simulates the draft with each combination of the values of one or two keys. Defaults are derived anew for each, so
/// an unstated global batch grows with the GPUs. If no combination is valid, the first one's InputError is thrown.
/// `progress` is called from any thread.
Sweep run_sweep(const JobDraft& draft, std::vector<KeyValues> keys, int threads = 0,
                const std::function<void(std::int64_t done, std::int64_t total)>& progress = {});

}  // namespace stepcast
