#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "sim/base/setting.hpp"
#include "sim/job/job.hpp"

namespace stepcast {

/// How one field of a Job is read from a file and written to one.
struct Field {
  std::function<void(Job&, const Setting&)> read;
  std::function<Value(const Job&)> write;  ///< Null where the field is not set.
  std::string schema;                      ///< JSON Schema of the value.
  std::function<void(Job&)> reset;         ///< To its value in `Job{}`.
};

/// The jobs for which a key means something.
struct Scope {
  std::function<bool(const Job&)> holds;  ///< Empty for every job.
  std::string description;                ///< Completes "it applies only to".
};

/// Set where a job's other settings leave a key without effect. The text completes the warning "KEY has no effect",
/// and is empty where none is due.
using Idle = std::optional<std::string>;
inline Idle idle_if(bool idle, std::string_view why = {}) { return idle ? Idle(why) : std::nullopt; }

/// One key of the job file. The table of these is the only place that spells a key's type and limits.
struct JobKey {
  std::string name;
  Field field;
  std::string help;
  Scope scope;
  std::function<Idle(const Job&, int gpus_per_node)> idle;  ///< Empty for a key that is read wherever it applies.

  bool applies_to(const Job& job) const { return !scope.holds || scope.holds(job); }
  bool is_read(const Job& job, int gpus_per_node) const {
    return applies_to(job) && !(idle && idle(job, gpus_per_node));
  }
  std::string_view section() const { return std::string_view(name).substr(0, name.find('.')); }
  std::string_view short_name() const { return std::string_view(name).substr(name.find('.') + 1); }
};

/// All keys of a job whose optimizer is one of `kinds`. It and they must outlive the drafts and jobs that use it.
class KeyTable {
 public:
  explicit KeyTable(std::vector<const OptimizerDescriptor*> kinds);

  const std::vector<const OptimizerDescriptor*>& kinds() const { return kinds_; }
  const OptimizerDescriptor& first_kind_that(bool OptimizerDescriptor::* trait) const;
  /// In the order of a written file.
  std::span<const JobKey> all() const { return keys_; }
  /// In any letter case; null where there is no such key.
  const JobKey* find(std::string_view name) const;
  bool is_section(std::string_view name) const;
  /// The key of `setting`, or an InputError that suggests the nearest one.
  const JobKey& key_of(const Setting& setting) const;

 private:
  std::string advice_for_unknown(const Setting& setting) const;

  std::vector<const OptimizerDescriptor*> kinds_;
  std::vector<JobKey> keys_;
  std::unordered_map<std::string, std::size_t> by_lower_case_name_;
  std::vector<std::string> sections_;
};

inline std::span<const JobKey> job_keys() { return built_in_keys().all(); }
inline const JobKey* find_job_key(std::string_view name) { return built_in_keys().find(name); }
inline bool is_job_section(std::string_view name) { return built_in_keys().is_section(name); }
inline const JobKey& job_key_of(const Setting& setting) { return built_in_keys().key_of(setting); }

}  // namespace stepcast
