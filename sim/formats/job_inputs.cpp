#include "sim/formats/job_inputs.hpp"

#include <algorithm>
#include <filesystem>
#include <optional>

#include "sim/base/decoding.hpp"
#include "sim/base/document.hpp"
#include "sim/cluster/cluster_file.hpp"
#include "sim/formats/hugging_face.hpp"
#include "sim/formats/megatron_script.hpp"
#include "sim/formats/nemo.hpp"
#include "sim/formats/topology_inputs.hpp"
#include "sim/job/keys.hpp"

namespace stepcast {
namespace {

constexpr std::size_t largest_topology_file = 4 << 20;  ///< A larger one is not worth searching for their marks.

/// The job inside what `explain --json` or `tune --json` printed, or else the document itself.
const Value& job_within(const Value& document) {
  const Value* holder = document.find("recommended") ? document.find("recommended") : &document;
  return holder->find("job") ? *holder->find("job") : document;
}

JobDraft read_document(const Value& document, const std::string& path) {
  if (!document.get_if<Value::Object>()) {
    throw InputError({path},
                     "this is no job file, Hugging Face config.json, NeMo file, Megatron-LM script, cluster "
                     "file or topology file; check the path");
  }
  if (is_hugging_face_config(document)) return read_hugging_face(document, path);
  if (!is_cluster_file(document)) return draft_of_job_file(job_within(document), path);
  JobDraft draft;
  // A pipe cannot be read again.
  const bool lasts = std::filesystem::is_regular_file(path);
  draft.set("cluster.topology", lasts ? std::filesystem::absolute(path).string() : to_json(document), {path});
  return draft;
}

class Inputs {
 public:
  Inputs(std::vector<std::string> assignments, const FileLedger& ledger)
      : assignments_(std::move(assignments)), ledger_(ledger) {}

  void add_file(const std::string& path) {
    const std::string text = without_paste_marks(ledger_.read_text(path));
    if (is_launch_script(text)) return add_script(text, path);
    if (auto facts = text.size() <= largest_topology_file ? read_topology_file(text, path) : std::nullopt) {
      return (topology_ ? *topology_ : topology_.emplace()).merge(std::move(*facts), path);
    }
    const Value document = parse_document(text, path);
    if (!is_nemo_config(document)) return drafts_.push_back(read_document(document, path));
    // NeMo files make one configuration, which stands where the first of them does.
    if (!nemo_place_) {
      nemo_place_ = drafts_.size();
      drafts_.emplace_back();
    }
    nemo_.add_file(document, path);
  }

  JobDraft merged(const std::optional<std::string>& cluster) && {
    std::erase_if(assignments_, [&](const std::string& assignment) {
      return script_variables_.contains(assignment.substr(0, assignment.find('='))) ||
             (nemo_place_ && nemo_.take_override(assignment));
    });
    if (nemo_place_) drafts_[*nemo_place_] = nemo_.draft();
    JobDraft whole;
    for (JobDraft& draft : drafts_) whole.merge(std::move(draft));
    if (cluster) whole.set("cluster.topology", *cluster, {"--cluster"});
    for (const std::string& assignment : assignments_) whole.merge(draft_of(parse_assignment(assignment)));
    apply_topology_files(std::move(topology_), whole, ledger_);
    if (const Setting* topology = whole.find("cluster.topology")) enter_cluster_files(*topology, ledger_);
    return whole;
  }

 private:
  void add_script(const std::string& text, const std::string& path) {
    std::map<std::string, std::string> variables;
    for (const std::string& assignment : assignments_) {
      const std::size_t equals = assignment.find('=');
      const std::string name = assignment.substr(0, equals);
      if (equals == std::string::npos || name.find('.') != std::string::npos) continue;
      const bool whole_section = is_job_section(name) && assignment[equals + 1] == '{';
      if (!whole_section) variables[name] = assignment.substr(equals + 1);
    }
    ScriptJob script = read_megatron_script(text, path, variables, ledger_);
    for (const auto& [name, value] : variables) {
      if (script.variables.contains(name)) script_variables_.insert(name);
    }
    drafts_.push_back(std::move(script.draft));
  }

  std::vector<std::string> assignments_;
  const FileLedger& ledger_;
  std::vector<JobDraft> drafts_;
  std::set<std::string> script_variables_;
  std::optional<TopologyFacts> topology_;
  NemoReader nemo_;
  std::optional<std::size_t> nemo_place_;
};

/// Hydra's users write overrides as bare words.
bool is_bare_assignment(const std::string& word) {
  std::error_code ignored;
  const std::size_t equals = word.find('=');
  return equals != std::string::npos && word.find('/') > equals && !std::filesystem::exists(word, ignored);
}

}  // namespace

JobDraft read_job_inputs(std::span<const std::string> paths, std::span<const std::string> assignments,
                         const std::optional<std::string>& cluster, const FileLedger& ledger) {
  std::vector<std::string> files;
  std::vector<std::string> all_assignments;
  for (const std::string& word : paths) (is_bare_assignment(word) ? all_assignments : files).push_back(word);
  all_assignments.insert(all_assignments.end(), assignments.begin(), assignments.end());
  Inputs inputs(std::move(all_assignments), ledger);
  for (const std::string& path : files) inputs.add_file(path);
  return std::move(inputs).merged(cluster);
}

}  // namespace stepcast
