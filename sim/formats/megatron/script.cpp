#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <span>

#include "sim/base/document.hpp"
#include "sim/base/quoting.hpp"
#include "sim/base/text.hpp"
#include "sim/formats/megatron/megatron.hpp"
#include "sim/formats/shell/script.hpp"
#include "sim/formats/shell/variables.hpp"
#include "sim/job/keys.hpp"

namespace stepcast::formats {
namespace {

using shell::Argument;
using Arguments = std::span<const Argument>;

/// Every training command has at least one of these.
constexpr std::array telltale_flags{"--num-layers", "--hidden-size", "--micro-batch-size"};

bool has_telltale_flag(std::string_view text) {
  return std::ranges::any_of(telltale_flags, [&](const char* flag) { return text.find(flag) < text.size(); });
}

bool is_flag(const Argument& argument) {
  const std::string& text = argument.text;
  return text.size() > 1 && text[0] == '-' && !parse_number(text);
}

/// Whether a flag takes no value, for the common ones.
bool is_megatron_switch(std::string_view flag) {
  return is_listed(flag,
                   "--no-* --use-* --disable-* --overlap-* --untie-* --log-throughput --mock-data --bf16 --fp16 "
                   "--swiglu --sequence-parallel --group-query-attention --tp-comm-overlap --moe-grouped-gemm "
                   "--recompute-activations --grad-reduce-in-bf16 *=*");
}

/// Adds each flag with its values, under `prefix`. The last of two equal flags wins, as it does in Megatron.
void add_flags(LaunchSettings& settings, Arguments arguments, std::string_view prefix) {
  for (auto at = std::ranges::find_if(arguments, is_flag); at != arguments.end();) {
    const auto next = std::find_if(at + 1, arguments.end(), is_flag);
    const std::size_t equals = at->text.find('=');
    std::string name = at->text.substr(0, equals);
    std::ranges::replace(name, '_', '-');
    // Settings ignore letter case, and srun's -N and -n differ.
    if (name == "-N") name = "--nodes";
    std::vector<Argument> values(at + 1, next);
    if (equals != std::string::npos) values = {{at->text.substr(equals + 1), at->why_unknown}};

    LaunchSettings::Entry entry{{std::string(prefix) + name, "", at->origin}};
    if (equals == std::string::npos) entry.why_doubtful = at->why_unknown;
    values.resize(std::min<std::size_t>(values.size(), name == "--rampup-batch-size" ? 3 : 1));
    Value::List items;
    for (const Argument& value : values) {
      items.push_back(value.text == "null" ? Value(value.text) : parse_scalar(value.text));
      if (entry.why_unknown.empty()) entry.why_unknown = value.why_unknown;
    }
    if (!items.empty()) entry.setting.value = items.size() == 1 ? items[0] : Value(items);
    settings.add(std::move(entry));
    at = next;
  }
}

std::vector<Argument> sbatch_options(std::string_view text, const std::string& source) {
  std::vector<Argument> options;
  int line = 0;
  for (const std::string_view content : split(text, '\n')) {
    ++line;
    if (!trim(content).starts_with("#SBATCH")) continue;
    for (std::string& word : shell::words_of(trim(content).substr(std::string_view("#SBATCH").size()))) {
      if (word.starts_with('#')) break;
      options.push_back({.text = std::move(word), .origin = {source, line}});
    }
  }
  return options;
}

/// The number at the end of the first of these options that is there: "8", "gpu:h100:8" or torchrun's "1:8".
std::int64_t last_number(LaunchSettings& settings, std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) {
    const Setting* setting = settings.find(name, "cluster.gpus");
    if (!setting || setting->value.get_if<bool>()) continue;
    const auto number = parse_integer(split(setting->text(), ':').back());
    if (number > 0 && number <= max_ranks) return *number;
  }
  return 0;
}

std::int64_t allocated_nodes(LaunchSettings& settings) { return last_number(settings, {"sbatch --nodes"}); }

std::int64_t allocated_gpus_per_node(LaunchSettings& settings) {
  return last_number(settings, {"sbatch --gpus-per-node", "sbatch --gres"});
}

/// What Slurm would tell the script, as far as its #SBATCH lines say.
std::map<std::string, std::string> slurm_variables(LaunchSettings& settings) {
  const std::int64_t nodes = allocated_nodes(settings);
  const std::int64_t gpus = allocated_gpus_per_node(settings);
  const std::int64_t tasks_per_node = last_number(settings, {"sbatch --ntasks-per-node"});
  const std::int64_t tasks = std::max(last_number(settings, {"sbatch --ntasks", "sbatch -n"}), nodes * tasks_per_node);
  std::map<std::string, std::string> variables;
  for (const auto& [name, value] : {std::pair{"SLURM_NNODES", nodes},
                                    {"SLURM_JOB_NUM_NODES", nodes},
                                    {"SLURM_GPUS_PER_NODE", gpus},
                                    {"SLURM_GPUS_ON_NODE", gpus},
                                    {"SLURM_NTASKS_PER_NODE", tasks_per_node},
                                    {"SLURM_NTASKS", tasks},
                                    {"SLURM_NPROCS", tasks}}) {
    if (value > 0) variables[name] = std::to_string(value);
  }
  return variables;
}

/// torchrun and DeepSpeed start a process for each GPU. Without them, each task of srun or mpirun is one.
void read_gpus(LaunchSettings& settings) {
  for (const char* name : {"launch --nproc-per-node", "launch --num-gpus"}) {
    if (!settings.has(name, "cluster.gpus")) continue;
    std::int64_t per_node = last_number(settings, {name});
    if (per_node == 0) per_node = allocated_gpus_per_node(settings);
    std::int64_t nodes = last_number(settings, {"launch --nnodes", "launch --num-nodes"});
    if (nodes == 0) nodes = std::max<std::int64_t>(1, allocated_nodes(settings));
    return derive_gpus(settings, nodes, per_node, name);
  }
  for (const char* name :
       {"launch --num-processes", "launch --ntasks", "launch -np", "launch -n", "sbatch --ntasks", "sbatch -n"}) {
    if (const std::int64_t tasks = last_number(settings, {name})) return derive_gpus(settings, 1, tasks, name);
  }
  std::int64_t per_node = last_number(settings, {"launch --ntasks-per-node", "sbatch --ntasks-per-node"});
  if (per_node == 0) per_node = allocated_gpus_per_node(settings);
  derive_gpus(settings, last_number(settings, {"launch --nodes", "sbatch --nodes"}), per_node, "sbatch --nodes");
}

/// Exported variables, and those that `env`, `mpirun -x` or `srun --export` pass.
void read_environment(LaunchSettings& settings, const shell::Call& call, Arguments launcher) {
  std::map<std::string, Argument> environment = call.environment;
  for (const Argument& argument : launcher) {
    std::string_view text = argument.text;
    if (text.starts_with("--export=")) text.remove_prefix(text.find('=') + 1);
    for (const std::string_view piece : argument.text.starts_with("--") ? split(text, ',') : std::vector{text}) {
      const std::size_t equals = piece.find('=');
      if (equals == std::string_view::npos) continue;
      environment[std::string(piece.substr(0, equals))] = {std::string(piece.substr(equals + 1)), argument.why_unknown,
                                                           false, argument.origin};
    }
  }
  for (const auto& [name, value] : environment) {
    if (value.only_unset) continue;
    settings.add({{"$" + name, parse_scalar(value.text), value.origin}, value.why_unknown});
    if (const JobKey* key = find_job_key("env." + name)) settings.copy("$" + name, key->name);
  }
}

std::vector<std::string> texts_of(const shell::Call& call) {
  std::vector<std::string> texts;
  texts.reserve(call.arguments.size());
  for (const Argument& argument : call.arguments) texts.push_back(argument.text);
  return texts;
}

shell::Call chosen_call(const shell::Findings& findings, const std::string& source, Notes& notes) {
  shell::Call call = findings.calls.empty() ? shell::Call{.origin = {source}} : findings.calls.front();
  for (const shell::Call& stray : findings.stray_flags) {
    if (findings.calls.empty()) {
      call.arguments.insert(call.arguments.end(), stray.arguments.begin(), stray.arguments.end());
      call.environment = stray.environment;
    } else {
      notes.warnings.push_back(
          fmt::format("{}: {} and what follows it are cut off from the command, so Megatron never "
                      "gets them; end the line before with a backslash",
                      to_string(stray.origin), stray.arguments.front().text));
    }
  }
  if (!has_telltale_flag(join(texts_of(call), " "))) {
    throw InputError({source},
                     "no command of this script passes Megatron-LM's --num-layers; give the script that "
                     "starts the training, or for NeMo its YAML file");
  }
  if (std::ranges::any_of(findings.calls,
                          [&](const shell::Call& other) { return texts_of(other) != texts_of(call); })) {
    notes.warnings.push_back(fmt::format("{}: the script can launch {} commands, and only this first one is read",
                                         to_string(call.origin), findings.calls.size()));
  }
  return call;
}

void note_blind_spots(const shell::Findings& findings, Arguments flags, Notes& notes) {
  if (!findings.unset.empty()) {
    notes.assumptions.push_back(fmt::format("the script starts with these unset (give one with --set NAME=VALUE): ${}",
                                            join(std::vector(findings.unset.begin(), findings.unset.end()), ", $")));
  }
  for (const std::string& file : findings.unread_files) {
    notes.assumptions.push_back(fmt::format("the sourced file {}, which was not read, changes nothing", file));
  }
  for (std::size_t at = 0; at < flags.size(); ++at) {
    const bool is_value = at > 0 && is_flag(flags[at - 1]) && !is_megatron_switch(flags[at - 1].text);
    if (is_value || !flags[at].text.empty() || flags[at].why_unknown.empty() || flags[at].only_unset) continue;
    notes.warnings.push_back(fmt::format("{}: an argument that may hold more flags is left out: {}",
                                         to_string(flags[at].origin), flags[at].why_unknown));
  }
}

/// A shell script, or a bare list of Megatron-LM's flags.
bool is_launch_script(std::string_view text) {
  text = trim(text);
  if (text.starts_with('{') && text.ends_with('}')) return false;
  // Reading it then refuses a script that is longer than this.
  text = text.substr(0, shell::max_script_bytes);
  return text.starts_with("#!") || std::ranges::any_of(split(text, '\n'), [](std::string_view line) {
           return has_telltale_flag(line.substr(0, line.find('#'))) || line.starts_with("#SBATCH");
         });
}

/// The script is read, never run. The variables among the overrides keep their values, whatever it assigns.
JobDraft read_script(std::span<const InputFile> files, Overrides& overrides, const FileLedger& ledger) {
  const std::string_view text = files[0].text;
  const std::string& source = files[0].path;
  std::map<std::string, std::string> variables;
  for (const std::string& word : overrides.words) {
    const std::size_t equals = word.find('=');
    const std::string name = word.substr(0, equals);
    if (equals == std::string::npos || name.find('.') != std::string::npos) continue;
    if (!is_job_section(name) || word[equals + 1] != '{') variables[name] = word.substr(equals + 1);
  }
  LaunchSettings settings(source);
  add_flags(settings, sbatch_options(text.substr(0, shell::max_script_bytes), source), "sbatch ");
  const shell::Findings findings = shell::read_script(text, source,
                                                      {.flags = {telltale_flags.begin(), telltale_flags.end()},
                                                       .presets = slurm_variables(settings),
                                                       .pinned = variables,
                                                       .ledger = ledger});
  for (const std::string& word : overrides.words) {
    const std::string name = word.substr(0, word.find('='));
    if (variables.contains(name) && findings.read.contains(name)) overrides.taken.insert(word);
  }
  const shell::Call call = chosen_call(findings, source, settings.draft().notes);

  // The training program's name parts the launcher's options from Megatron's own.
  const Arguments all = call.arguments;
  std::size_t first_flag = 0;
  for (std::size_t at = 0; at < all.size() && !has_telltale_flag(all[at].text); ++at) {
    if (all[at].text.ends_with(".py") || (!is_flag(all[at]) && all[at].text.starts_with("pretrain")))
      first_flag = at + 1;
  }
  add_flags(settings, first_flag > 0 ? all.first(first_flag) : all, "launch ");
  add_flags(settings, all.subspan(first_flag), "");
  read_gpus(settings);
  if (settings.has("sbatch --segment", "cluster.segment_nodes")) {
    const std::int64_t nodes = last_number(settings, {"sbatch --segment"});
    if (nodes > 0) settings.derive("cluster.segment_nodes", nodes, "sbatch --segment");
  }
  read_environment(settings, call, all.first(first_flag));
  note_blind_spots(findings, all.subspan(first_flag), settings.draft().notes);
  const std::string program = first_flag > 0 ? all[first_flag - 1].text : "";
  return megatron::draft_of_flags(std::move(settings), program);
}

void write_flag(const Spelling& wanted, const LaunchFile&, FrameworkChange& change) {
  const bool is_bare = wanted.value.is_null() || wanted.value == Value(true);
  (wanted.value.is_null() ? change.remove : change.add)
      .push_back(is_bare ? wanted.name : wanted.name + " " + shell_word(plain_text(wanted.value)));
}

}  // namespace

Format megatron_format() {
  return {.name = "megatron",
          .takes_text = is_launch_script,
          .read = read_script,
          .kinds = "megatron ddp fsdp",
          .table = &megatron::table(),
          .target = [](const Job&) -> std::string_view { return "Megatron-LM flags"; },
          .write = write_flag,
          .rules = megatron::rules_of};
}

}  // namespace stepcast::formats
