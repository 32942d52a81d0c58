#pragma once

#include <functional>
#include <string>
#include <vector>

#include "sim/job/draft.hpp"
#include "sim/job/job.hpp"

namespace stepcast {

/// What a framework makes of a change to the user's job, given the settings of theirs that stay as they are.
struct FrameworkRules {
  struct Restriction {
    std::string reason;
    std::function<bool(const Job&)> allows;
  };

  /// The framework would refuse, or silently override, a job that breaks one.
  std::vector<Restriction> restrictions;
  /// Amends the edits that go with a job's new layout by those that the framework makes by itself.
  std::function<void(const Job&, Edits&)> follow_layout = [](const Job&, Edits&) {};

  /// The first restriction that the job breaks, or null.
  const Restriction* broken_by(const Job& job) const {
    for (const Restriction& restriction : restrictions) {
      if (!restriction.allows(job)) return &restriction;
    }
    return nullptr;
  }
};

}  // namespace stepcast
