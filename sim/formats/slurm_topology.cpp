#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <boost/dynamic_bitset.hpp>
#include <map>
#include <numeric>

#include "sim/base/errors.hpp"
#include "sim/base/text.hpp"
#include "sim/base/units.hpp"
#include "sim/formats/host_list.hpp"
#include "sim/formats/log_text.hpp"
#include "sim/formats/topology_facts.hpp"
#include "sim/job/job.hpp"

namespace stepcast {
namespace {

constexpr std::array tier_names{"leaf", "spine", "core", "tier4", "tier5", "tier6"};
constexpr std::size_t max_switches = 20'000;

/// A line without its comment, joined to those that continue it.
struct Statement {
  int line = 0;
  std::string text;
};

/// A switch or a block.
struct Switch {
  Origin origin;
  std::string name;
  std::vector<std::string> nodes;
  std::vector<std::string> children;
  int level = -1;                  ///< 0 for a leaf; -1 until known.
  boost::dynamic_bitset<> leaves;  ///< The switches below it that hold nodes.
};

std::vector<Statement> statements_of(std::string_view text) {
  std::vector<Statement> statements;
  bool continues = false;
  int number = 0;
  for (std::string_view line : split(text, '\n')) {
    ++number;
    line = trim(line.substr(0, line.find('#')));
    if (line.empty()) continue;
    if (!continues) statements.push_back({number});
    continues = line.ends_with('\\');
    statements.back().text += line.substr(0, line.size() - (continues ? 1 : 0));
  }
  return statements;
}

bool starts_definition(const Statement& statement) {
  const std::string text = lower_case(statement.text);
  return text.starts_with("switchname=") || text.starts_with("blockname=");
}

class SlurmReader {
 public:
  explicit SlurmReader(std::string source) : source_(std::move(source)) {}

  void add(const Statement& statement);
  TopologyFacts finish();

 private:
  std::vector<std::string> expand(std::string_view list, const Origin& origin);
  void place(int index, int depth);
  void assign_nodes();
  void require_connected() const;
  void add_tiers(SwitchFacts& found);

  std::string source_;
  std::vector<Switch> switches_;
  std::map<std::string, int> by_name_;
  std::vector<int> own_nodes_;  ///< By switch: those that no earlier one holds.
  std::size_t names_left_ = 2 * static_cast<std::size_t>(max_ranks);
  bool blocks_ = false;
  TopologyFacts facts_;
};

std::vector<std::string> SlurmReader::expand(std::string_view list, const Origin& origin) {
  std::vector<std::string> names = expand_host_list(list, std::min<std::size_t>(names_left_, max_ranks), origin);
  names_left_ -= names.size();
  return names;
}

void SlurmReader::add(const Statement& statement) {
  Switch added{{source_, statement.line}};
  for (const std::string_view word : words_of(statement.text)) {
    const std::size_t equals = word.find('=');
    const std::string key = equals == std::string_view::npos ? "" : lower_case(word.substr(0, equals));
    std::string_view value = word.substr(equals + 1);
    if (value.size() > 1 && value.starts_with('"') && value.ends_with('"')) value = value.substr(1, value.size() - 2);
    if (key == "blocksizes" && added.name.empty()) return;
    if (key == "switchname" || key == "blockname") {
      added.name = value;
      blocks_ = key == "blockname";
    } else if (key == "nodes") {
      added.nodes = expand(value, added.origin);
    } else if (key == "switches") {
      added.children = expand(value, added.origin);
    } else if (key != "linkspeed" && key != "level" && key != "blockindex" && !key.starts_with("blocksize")) {
      throw InputError(added.origin, fmt::format("\"{}\" is none of SwitchName=, BlockName=, Nodes=, Switches=, "
                                                 "LinkSpeed= and BlockSizes=",
                                                 word.substr(0, 60)));
    }
  }
  // `scontrol show topology` repeats, for each upper switch, the nodes below it.
  if (!added.children.empty()) added.nodes.clear();
  if (added.name.empty()) throw InputError(added.origin, "the line needs a SwitchName= or a BlockName=");
  if (added.nodes.empty() && added.children.empty()) {
    throw InputError(added.origin, added.name + " has neither Nodes= nor Switches=; the file may be cut short");
  }
  if (const auto [earlier, fresh] = by_name_.emplace(added.name, switches_.size()); !fresh) {
    throw InputError(added.origin, fmt::format("{} is defined on line {} already", added.name,
                                               switches_[earlier->second].origin.line));
  }
  if (switches_.size() == max_switches) {
    throw InputError(added.origin, fmt::format("the file passes the limit of {} switches; keep only the part that the "
                                               "job runs on",
                                               max_switches));
  }
  switches_.push_back(std::move(added));
}

void SlurmReader::place(int index, int depth) {
  Switch& one = switches_[index];
  const auto reject_depth = [&] {
    throw InputError(one.origin, fmt::format("{} lies in a loop of switches, or in a tree of more than {} levels",
                                             one.name, tier_names.size()));
  };
  if (one.level >= 0) return;
  if (depth == std::ssize(tier_names)) reject_depth();
  int level = 0;
  one.leaves.resize(switches_.size());
  one.leaves[index] = one.children.empty();
  for (const std::string& name : one.children) {
    const auto child = by_name_.find(name);
    if (child == by_name_.end()) {
      throw InputError(
          one.origin,
          fmt::format("{} names the switch {}, which no line defines; the file may be cut short", one.name, name));
    }
    place(child->second, depth + 1);
    level = std::max(level, switches_[child->second].level + 1);
    one.leaves |= switches_[child->second].leaves;
  }
  if (level == std::ssize(tier_names)) reject_depth();
  one.level = level;
}

void SlurmReader::assign_nodes() {
  std::map<std::string_view, const Switch*> homes;
  bool warned = false;
  for (const Switch& one : switches_) {
    int& own = own_nodes_.emplace_back();
    for (const std::string& node : one.nodes) {
      const auto [home, fresh] = homes.emplace(node, &one);
      own += fresh ? 1 : 0;
      if (fresh || warned || home->second == &one) continue;
      warned = true;
      facts_.notes.warnings.push_back(
          fmt::format("{}: {} is under both {} and {}; each node counts once, under its first switch",
                      to_string(one.origin), node, home->second->name, one.name));
    }
  }
}

/// Upper switches join the leaves below them. A file of leaves alone says nothing of what lies above.
void SlurmReader::require_connected() const {
  if (std::ranges::max_element(switches_, {}, &Switch::level)->level == 0) return;
  std::vector<int> island(switches_.size());
  std::iota(island.begin(), island.end(), 0);
  const auto root_of = [&](int leaf) {
    while (island[leaf] != leaf) leaf = island[leaf] = island[island[leaf]];
    return leaf;
  };
  for (const auto& [name, index] : by_name_) {
    for (const std::string& child : switches_[index].children) island[root_of(by_name_.at(child))] = root_of(index);
  }
  std::vector<std::size_t> widths;
  widths.reserve(switches_.size());
  for (const Switch& one : switches_) widths.push_back(one.leaves.count());
  const Switch& widest = switches_[std::ranges::max_element(widths) - widths.begin()];
  const auto anchor = static_cast<int>(widest.leaves.find_first());
  for (int index = 0; index < std::ssize(switches_); ++index) {
    if (own_nodes_[index] == 0 || root_of(index) == root_of(anchor)) continue;
    const Switch& apart = switches_[index];
    throw InputError(apart.origin,
                     fmt::format("node {} under {} is disconnected from node {}; add a switch above both, or "
                                 "keep only the part that the job runs on",
                                 apart.nodes.front(), apart.name, switches_[anchor].nodes.front()));
  }
}

void SlurmReader::add_tiers(SwitchFacts& found) {
  std::map<int, std::vector<int>> sizes;  // By level.
  for (const Switch& one : switches_) {
    int nodes = 0;
    for (auto leaf = one.leaves.find_first(); leaf < switches_.size(); leaf = one.leaves.find_next(leaf)) {
      nodes += own_nodes_[leaf];
    }
    if (nodes > 0) sizes[one.level].push_back(nodes);
  }
  int below = 1;
  for (auto& [level, nodes] : sizes) {
    std::ranges::sort(nodes);
    const auto typical = static_cast<int>(round_up(nodes[nodes.size() / 2], below));
    if (typical >= found.nodes && !blocks_) break;
    const std::string name = blocks_ ? "block" : tier_names[level];
    if (nodes.front() != typical || nodes.back() != typical) {
      facts_.notes.assumptions.push_back(fmt::format("Each {} holds {} nodes; in {} they hold {} to {}", name, typical,
                                                     source_, nodes.front(), nodes.back()));
    }
    found.tiers.push_back({name, typical});
    below = typical;
  }
  if (sizes.size() == 1 && switches_.size() > 1) {
    facts_.notes.assumptions.push_back(fmt::format("A network joins the {} {} of {}, which shows nothing above them",
                                                   switches_.size(), blocks_ ? "blocks" : "switches", source_));
  }
}

TopologyFacts SlurmReader::finish() {
  if (switches_.empty()) throw InputError({source_}, "no line has a SwitchName= or a BlockName= with a name");
  for (int index = 0; index < std::ssize(switches_); ++index) place(index, 0);
  assign_nodes();
  require_connected();
  SwitchFacts found{.nodes = std::accumulate(own_nodes_.begin(), own_nodes_.end(), 0), .blocks = blocks_};
  if (found.nodes > max_ranks) {
    throw InputError({source_}, "the file names too many nodes; keep only the part that the job runs on");
  }
  add_tiers(found);
  facts_.switches = std::move(found);
  return std::move(facts_);
}

}  // namespace

std::optional<TopologyFacts> read_slurm_topology(std::string_view text, const std::string& source) {
  const std::vector<Statement> statements = statements_of(plain_text(text));
  const auto first = std::ranges::find_if(statements, starts_definition);
  if (first == statements.end()) return std::nullopt;
  SlurmReader reader(source);
  for (auto statement = statements.begin(); statement != statements.end(); ++statement) {
    const bool is_title = statement < first && statement->text.find('=') == std::string::npos;
    if (!is_title && !statement->text.starts_with("$ ")) reader.add(*statement);
  }
  return reader.finish();
}

}  // namespace stepcast
