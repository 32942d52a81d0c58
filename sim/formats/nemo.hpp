#pragma once

#include <string>
#include <string_view>

#include "sim/formats/hydra_config.hpp"
#include "sim/job/draft.hpp"

namespace stepcast {

/// A training configuration, also as the launcher or a checkpoint stores it.
bool is_nemo_config(const Value& document);

/// Gathers NeMo files and Hydra overrides, which all have to be in place before an interpolation is resolved.
class NemoReader {
 public:
  void add_file(const Value& document, const std::string& source);
  /// Takes `path=value`, `+path=value`, `++path=value` or `~path`. False where it is none of this configuration's.
  bool take_override(std::string_view assignment);
  JobDraft draft() const;

 private:
  HydraConfig config_;
  std::string source_;
  bool for_launcher_ = false;  ///< NeMo's launcher holds the configuration under `training`, and ignores the rest.
};

}  // namespace stepcast
