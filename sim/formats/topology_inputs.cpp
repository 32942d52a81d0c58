#include "sim/formats/topology_inputs.hpp"

#include <filesystem>

#include "sim/base/document.hpp"
#include "sim/cluster/cluster_file.hpp"
#include "sim/job/keys.hpp"

namespace stepcast {
namespace {

namespace fs = std::filesystem;

/// The file that the setting names, looked for beside the job file first.
std::optional<std::string> file_named_by(const Setting& topology) {
  const fs::path given = topology.text();
  if (is_preset(given.string())) return std::nullopt;
  for (const fs::path& path : {fs::path(topology.origin.source).parent_path() / given, given}) {
    if (std::error_code error; fs::is_regular_file(path, error)) return path.string();
  }
  return std::nullopt;
}

}  // namespace

void apply_topology_files(std::optional<TopologyFacts> facts, JobDraft& draft, const FileLedger& ledger) {
  std::optional<ClusterSpec> base;
  if (const Setting* topology = draft.find("cluster.topology")) {
    const auto path = file_named_by(*topology);
    if (auto named = path ? read_topology_file(ledger.read_text(*path), *path) : std::nullopt) {
      if (!facts) facts.emplace();
      facts->merge(std::move(*named), *path);
    } else if (facts) {
      base = load_cluster_spec(path.value_or(topology->text()), ledger);
    }
  }
  if (!facts) return;
  const auto spec = cluster_from_facts(*facts, base, draft.notes);
  if (!spec) throw InputError(std::string(unknown_gpu_question));
  draft.set("cluster.topology", to_json(to_short_cluster_file(*spec)), {"topology files"});
}

void enter_cluster_files(const Setting& topology, const FileLedger& ledger) {
  try {
    Job job;
    job_key_of(topology).field.read(job, topology);
    const std::string& name = job.cluster.topology;
    // Looking into a pipe would use it up.
    if (std::error_code error; name.starts_with('{') || fs::is_regular_file(name, error))
      load_cluster_spec(name, ledger);
  } catch (const FileClash&) {
    throw;
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): a command that needs no cluster goes on.
  }
}

}  // namespace stepcast
