#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "sim/base/errors.hpp"
#include "sim/formats/framework_change.hpp"
#include "sim/job/job.hpp"
#include "tuner/tuning.hpp"

namespace stepcast {

/// A change beyond the optimizer's settings, and the memory that the job needs after it.
struct Remedy {
  std::int64_t peak_bytes = 0;
  std::vector<OptionChange> changes;
  bool changes_arithmetic = false;
};

/// Those that save a notable share of a valid job's memory and that its framework allows, the leanest first.
std::vector<Remedy> remedies_for(const Job& job, const FrameworkRules& rules, const JobDraft& draft = {});

/// What the tuner throws when no setting fits.
struct NothingFits : CheckFailure {
  struct Findings {
    TunedJob baseline;
    Job leanest;
    std::int64_t smallest_bytes = 0;
    std::int64_t simulated = 0;
    std::vector<Remedy> remedies;
  };

  NothingFits(const std::string& message, Findings found)
      : CheckFailure(message), findings(std::make_shared<const Findings>(std::move(found))) {}

  std::shared_ptr<const Findings> findings;  ///< Shared, so that copying the exception cannot throw.
};

/// For a job that needs more than `memory_bytes` even at its leanest: what it needs, for what, and what each change
/// beyond the optimizer's settings would bring that down to.
std::string describe_shortfall(const Job& leanest, const std::vector<Remedy>& remedies, std::int64_t memory_bytes);

}  // namespace stepcast
