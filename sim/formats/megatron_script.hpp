#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>

#include "sim/base/file_ledger.hpp"
#include "sim/job/draft.hpp"

namespace stepcast {

/// A shell script, or a bare list of Megatron-LM's flags.
bool is_launch_script(std::string_view text);

struct ScriptJob {
  JobDraft draft;
  std::set<std::string> variables;  ///< Those that the script reads.
};

/// The job that a Megatron-LM launch script would start. The script is read, never run. `variables` keep the given
/// values, whatever it assigns.
ScriptJob read_megatron_script(std::string_view text, const std::string& source,
                               const std::map<std::string, std::string>& variables = {}, const FileLedger& ledger = {});

}  // namespace stepcast
