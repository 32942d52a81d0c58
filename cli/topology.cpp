#include <fmt/core.h>

#include <array>

#include "cli/commands.hpp"
#include "cli/common/cluster_input.hpp"
#include "cli/common/flags.hpp"
#include "cli/common/print.hpp"
#include "sim/base/errors.hpp"
#include "sim/base/quoting.hpp"
#include "sim/base/text.hpp"
#include "sim/cluster/cluster.hpp"
#include "sim/cluster/cluster_file.hpp"
#include "sim/cluster/drawing.hpp"

namespace stepcast::cli {
namespace {

Value counts_of(const ClusterSpec& spec) {
  return Value::Object{{"gpus_per_node", spec.node.gpus},
                       {"nics_per_node", spec.network.nics_per_node},
                       {"nvlinks_per_gpu", spec.nvlink.kind == NvlinkKind::none ? 0 : spec.nvlink.links_per_gpu},
                       {"nodes", spec.network.nodes > 0 ? Value(spec.network.nodes) : Value()}};
}

Value counts_of(const TopologyFacts& facts) {
  return Value::Object{{"gpus_per_node", facts.node ? Value(facts.node->gpus) : Value()},
                       {"nics_per_node", or_null(facts.nics)},
                       {"nvlinks_per_gpu", facts.nvlink ? Value(facts.nvlink->links_per_gpu) : Value()},
                       {"nodes", facts.switches ? Value(facts.switches->nodes) : Value()}};
}

void list_presets(const Arguments& arguments) {
  if (arguments.has("--output") || arguments.has("--dot") || !arguments.sets.empty()) {
    throw InputError("name a preset or a file, as in `stepcast topology dgx-h100`");
  }
  std::string lines = fmt::format("{:<18}Each node has", "Preset");
  Value::List presets;
  for (const std::string& name : preset_names()) {
    const ClusterSpec spec = load_cluster_spec(name);
    lines += fmt::format("\n{:<18}{}", name, spec.description);
    presets.push_back(counts_of(spec));
    presets.back()["name"] = name;
    presets.back()["description"] = spec.description;
  }
  if (arguments.json) {
    Value result = counts_of(TopologyFacts{});
    result["presets"] = std::move(presets);
    give_json(arguments, result);
    return;
  }
  print_line(lines);
  print_line("\n`stepcast topology NAME` shows one.");
}

void print_counts(const Value& counts) {
  constexpr std::array labels{"GPUs a node", "NICs a node", "NVLinks a GPU", "Nodes"};
  Table table;
  for (std::size_t index = 0; index < labels.size(); ++index) {
    const Value& count = (*counts.get_if<Value::Object>())[index].value;
    table.add({labels[index], count.is_null() ? "not said" : fmt::format("{}", count.number())});
  }
  print_line("The files say:");
  table.print();
}

void print_cluster(const ClusterSpec& spec, bool with_sources) {
  print_line(spec.name + (spec.description.empty() ? "" : ": " + spec.description) + "\n");
  print_line(trim(draw_tree(spec)));
  print_line("\nIn brackets: each link's name, for cluster.slow_links, and its raw rate one way.");
  if (!with_sources || spec.sources.empty()) return;
  Table table;
  for (const auto& [topic, source] : spec.sources) table.add({topic, source});
  print_line("\nSources:");
  table.print();
}

void topology(const Arguments& arguments) {
  if (arguments.files.empty() && !arguments.cluster) {
    list_presets(arguments);
    return;
  }
  const auto output = output_path(arguments, "--output");
  auto [facts, spec, notes] = load_cluster_input(arguments);
  if (!spec && (output || arguments.has("--dot"))) throw InputError(std::string(unknown_gpu_question));
  if (!spec) notes.warnings.emplace_back(unknown_gpu_question);
  if (output) write_cluster_file(*spec, *output);

  Value result = facts ? counts_of(*facts) : counts_of(*spec);
  if (arguments.json) {
    result["cluster"] = spec ? to_cluster_file(*spec) : Value();
    if (arguments.has("--dot")) result["dot"] = draw_dot(*spec);
    result["assumptions"] = notes.assumptions;
    result["warnings"] = notes.warnings;
    give_json(arguments, result);
  } else if (arguments.has("--dot")) {
    print_line(trim(draw_dot(*spec)));
  } else {
    if (facts) print_counts(result);
    if (facts && spec) print_line();
    if (spec) print_cluster(*spec, !facts);
    print_assumptions(notes);
    if (output) print_line(fmt::format("\nWrote {}; use it with --cluster {}", *output, shell_word(*output)));
  }
  give_warnings(arguments, notes);
}

}  // namespace

Command topology_command() {
  return {
      .name = "topology",
      .summary = "Lists the cluster presets, shows one, or reads topology files",
      .example = R"(stepcast topology
                        stepcast topology dgx-h100 --set network.nic_gbps=200 -o cluster.json
                        stepcast topology nccl-topo.xml /etc/slurm/topology.conf -o cluster.json)",
      .flags = {{"--output", "CLUSTER", "Writes a cluster file", "-o"}, {"--dot", "", "Prints the graph for Graphviz"}},
      .run = topology};
}

}  // namespace stepcast::cli
