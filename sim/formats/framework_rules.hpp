#pragma once

#include <functional>
#include <string>
#include <vector>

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
  /// Makes the changes that the framework makes by itself under a new layout. May be empty.
  std::function<void(Job&)> follow_layout;

  /// The first restriction that the job breaks, or null.
  const Restriction* broken_by(const Job& job) const {
    for (const Restriction& restriction : restrictions) {
      if (!restriction.allows(job)) return &restriction;
    }
    return nullptr;
  }
};

}  // namespace stepcast
