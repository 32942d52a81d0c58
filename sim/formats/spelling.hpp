#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "sim/formats/framework_rules.hpp"
#include "sim/job/draft.hpp"

/// What the frameworks' writers of advice share. Lists of names are those of `is_listed`.
namespace stepcast::spelling {

/// One setting of a framework, as it must stand to give a job.
struct Spelling {
  std::string job_key;
  std::string name;  ///< Empty where the framework derives the value from other settings.
  Value value;       ///< Null where it must be absent. True for a Megatron-LM switch.
  /// Job keys. Once one of them changes, the launch file must say `value`, even if the job's own value is the same:
  /// the file may hold a setting that was idle so far, or rely on a default that moves.
  std::string_view restated_with;
  Value unstated;  ///< What the framework takes where the file says nothing.
};

using Spellings = std::vector<Spelling>;

inline constexpr std::string_view pipeline_keys = "parallel.pp parallel.vpp";
inline constexpr std::string_view split_keys = "parallel.tp parallel.pp parallel.vpp parallel.cp parallel.ep";
/// Those that move the samples in one micro-batch of all ranks.
inline constexpr std::string_view batch_keys = "batch.micro parallel.tp parallel.pp parallel.cp";

Spellings megatron_spellings(const Job& job, const LaunchFile& file);
Spellings nemo_spellings(const Job& job);
FrameworkRules megatron_rules(const Job& own, const LaunchFile& file);
/// `has_file` is false for a job that was not read from a NeMo file.
FrameworkRules nemo_rules(const Job& own, const LaunchFile& file, bool has_file);

inline Value only_if(bool present, Value value = true) { return present ? std::move(value) : Value(); }
/// A size of 0 and a single chunk are said by saying nothing.
Value stated_option(const Job& job, std::string_view key);
/// Whether the embedding and the loss each take a layer's place in the pipeline.
bool splits_with_embedding_and_loss(const Job& job);
/// `names` are those of the granularity, the method and the count of layers.
void spell_recompute(const Job& job, const std::array<const char*, 3>& names, Spellings& out);
void restate(Spellings& spellings, std::string_view names, std::string_view with, const Value& unstated = {});

/// Gathers restrictions. One that the user's own job breaks is left out, since their release evidently lacks it.
class RuleList {
 public:
  using Test = std::function<bool(const Job&)>;

  RuleList(const Job& own, const LaunchFile& file) : own_(own), file_(file) {}

  /// The first of these settings that is given, and is neither false nor 0. Empty where none is.
  std::string_view given(std::string_view names) const;
  /// In lower case; empty where it is absent or cannot be known.
  std::string word(std::string_view name) const;
  std::int64_t count(std::string_view name, std::int64_t otherwise = 0) const;

  void require(std::string reason, Test allows);
  /// Where one of `names` is given, a job needs `what`.
  void needs(std::string_view names, std::string_view what, Test allows);
  /// Where one of `names` is given, these job keys keep their values.
  void fixes(std::string_view names, std::string_view keys);
  void keep(std::string reason, std::string_view keys);
  /// The rules of Megatron-core, on which both frameworks run. `vocabulary` names a size that is not padded further.
  void add_core_rules(std::string_view vocabulary);

  FrameworkRules take(std::function<void(const Job&, Edits&)> follow_layout) &&;

 private:
  const Job& own_;
  const LaunchFile& file_;
  FrameworkRules rules_;
};

}  // namespace stepcast::spelling
