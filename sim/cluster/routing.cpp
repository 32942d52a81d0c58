#include "sim/cluster/routing.hpp"

#include <algorithm>
#include <numeric>

#include "sim/base/units.hpp"

namespace stepcast {
namespace {

/// What one part of a transfer adds to each link of its route.
struct Load {
  double local = 0;
  double network = 0;
};

/// Gathers the loads on one node's links.
class NodeLoads {
 public:
  NodeLoads(const Fabric& fabric, int node) : fabric_(fabric), graph_(fabric.graph()), node_(node) {}

  void add_send(int from, int to);
  void add_to_next(RankGroup group);
  void add_spread(RankGroup group, Traffic traffic);
  std::vector<LinkShare> take();

 private:
  int gpu_of(int rank) const { return rank % fabric_.gpus_per_node(); }
  int node_of(int rank) const { return rank / fabric_.gpus_per_node(); }
  const Route& route(int from, int to) const { return graph_.between_gpus[gpu_of(from)][gpu_of(to)]; }
  RankGroup members_here(RankGroup group) const {
    return members_near(group, node_ * fabric_.gpus_per_node(), fabric_.gpus_per_node());
  }

  void add(LinkId link, Load load) { shares_.push_back({link, load.local, load.network}); }
  void add_out(const Route& ways, Load load);
  void add_in(const Route& ways, Load load);
  void add_network_send(int from, int to);
  bool is_joined_by_mesh(RankGroup here) const;
  void add_local(RankGroup here, Traffic traffic, bool leaves_node);
  double ring_share(RankGroup in_domain, int rank) const;
  void add_network(RankGroup group, RankGroup in_domain, Traffic traffic, int rank);

  const Fabric& fabric_;
  const NodeGraph& graph_;
  int node_;
  std::vector<LinkShare> shares_;
};

void NodeLoads::add_out(const Route& ways, Load load) {
  for (const Way way : ways) {
    if (fabric_.can_limit(way)) add(fabric_.link_on(node_, way), load);
  }
}

void NodeLoads::add_in(const Route& ways, Load load) {
  for (const Way way : ways) {
    if (fabric_.can_limit(way)) add(fabric_.link_on(node_, reversed(way)), load);
  }
}

void NodeLoads::add_send(int from, int to) {
  if (from == to || (node_of(from) != node_ && node_of(to) != node_)) return;
  if (from / fabric_.domain_ranks() != to / fabric_.domain_ranks()) {
    add_network_send(from, to);
  } else if (node_of(from) == node_of(to)) {
    add_out(route(from, to), {.local = 1});
  } else if (node_of(from) == node_) {
    add_out(graph_.to_nvswitch[gpu_of(from)], {.local = 1});
  } else {
    add_in(graph_.to_nvswitch[gpu_of(to)], {.local = 1});
  }
}

void NodeLoads::add_network_send(int from, int to) {
  const Load load{.network = 1};
  const int exit_gpu = gpu_of(is_relayed(fabric_, from, to) ? to : from);
  const int exit_port = graph_.port_of_gpu[exit_gpu];
  const int entry_port = graph_.port_of_gpu[gpu_of(to)];
  const bool sends = node_of(from) == node_;
  if (sends) {
    add_out(graph_.between_gpus[gpu_of(from)][exit_gpu], load);
    add_out(graph_.to_network[exit_gpu], load);
  } else {
    add_in(graph_.to_network[gpu_of(to)], load);
  }
  for (const Uplinks& tier : fabric_.uplinks()) {
    const LinkId up = Fabric::uplink_of(tier, node_of(from), exit_port);
    const LinkId down = Fabric::uplink_of(tier, node_of(to), entry_port);
    if (tier.can_limit && up != down) add(sends ? up : reversed(down), load);
  }
}

void NodeLoads::add_to_next(RankGroup group) {
  const RankGroup here = members_here(group);
  if (here.size == 0) return;
  const auto next = [&](int rank) { return rank == group.last() ? group.first : rank + group.stride; };
  for (int index = 0; index < here.size; ++index) add_send(here.member(index), next(here.member(index)));
  if (here.size < group.size)
    add_send(here.first == group.first ? group.last() : here.first - group.stride, here.first);
}

bool NodeLoads::is_joined_by_mesh(RankGroup here) const {
  std::vector<int> reached{here.first};
  for (std::size_t done = 0; done < reached.size(); ++done) {
    for (int index = 0; index < here.size; ++index) {
      const int peer = here.member(index);
      const bool linked = mesh_links(fabric_.spec(), gpu_of(reached[done]), gpu_of(peer)) > 0;
      if (linked && std::ranges::find(reached, peer) == reached.end()) reached.push_back(peer);
    }
  }
  return std::ssize(reached) == here.size;
}

/// Without an NVSwitch, where each pair of GPUs has its own route.
void NodeLoads::add_local(RankGroup here, Traffic traffic, bool leaves_node) {
  const double peers = here.size - 1;
  if (traffic == Traffic::rings && !is_joined_by_mesh(here)) {
    // One ring in rank order. Where it leaves the node, one hop fewer carries the same local bytes.
    for (int index = 0; index < (leaves_node ? here.size - 1 : here.size); ++index) {
      add_out(route(here.member(index), here.member((index + 1) % here.size)), {leaves_node ? here.size / peers : 1});
    }
    return;
  }
  for (int index = 0; index < here.size; ++index) {
    const int from = here.member(index);
    const auto weight = [&](int peer) {
      if (peer == index) return 0;
      return traffic == Traffic::rings ? mesh_links(fabric_.spec(), gpu_of(from), gpu_of(here.member(peer))) : 1;
    };
    double total = 0;
    for (int peer = 0; peer < here.size; ++peer) total += weight(peer);
    for (int peer = 0; peer < here.size; ++peer) {
      if (weight(peer) > 0) add_out(route(from, here.member(peer)), {weight(peer) / total});
    }
  }
}

/// The part of a domain's rings that leaves through `rank`. Each port that the members have takes as many rings as
/// it can feed, and the members beside one port take turns.
double NodeLoads::ring_share(RankGroup in_domain, int rank) const {
  const auto weight = [&](int member) {
    const RankGroup beside = members_near(in_domain, member, fabric_.gpus_per_node());
    int sharers = 0;
    for (int index = 0; index < beside.size; ++index) {
      sharers += graph_.port_of_gpu[gpu_of(beside.member(index))] == graph_.port_of_gpu[gpu_of(member)] ? 1 : 0;
    }
    double narrowest = std::numeric_limits<double>::max();
    for (const Way way : graph_.to_network[gpu_of(member)]) {
      narrowest = std::min(narrowest, fabric_.healthy_bytes_per_second(way));
    }
    return narrowest / sharers;
  };
  double total = 0;
  for (int index = 0; index < in_domain.size; ++index) total += weight(in_domain.member(index));
  return weight(rank) / total;
}

void NodeLoads::add_network(RankGroup group, RankGroup in_domain, Traffic traffic, int rank) {
  const double remote = group.size - in_domain.size;
  double share = 0;
  if (traffic == Traffic::rings) {
    share = ring_share(in_domain, rank);
  } else {
    const double fullest = most_per_domain(fabric_, group);
    share = remote / (fullest * (group.size - fullest));
  }
  add_out(graph_.to_network[gpu_of(rank)], {.network = share});
  add_in(graph_.to_network[gpu_of(rank)], {.network = share});

  for (const Uplinks& tier : fabric_.uplinks()) {
    if (!tier.can_limit) continue;
    const RankGroup below = members_near(group, rank, std::int64_t{tier.nodes} * fabric_.gpus_per_node());
    if (below.size == group.size) continue;
    // Ranks follow the switches, so a ring leaves each switch once, however many domains lie under it.
    const double leaving = traffic == Traffic::rings ? 1.0 / blocks_spanned(below, fabric_.domain_ranks())
                                                     : std::min(1.0, (group.size - below.size) / remote);
    const LinkId up = Fabric::uplink_of(tier, node_, graph_.port_of_gpu[gpu_of(rank)]);
    add(up, {.network = share * leaving});
    add(reversed(up), {.network = share * leaving});
  }
}

void NodeLoads::add_spread(RankGroup group, Traffic traffic) {
  const RankGroup here = members_here(group);
  if (here.size == 0) return;
  const RankGroup in_domain = members_near(group, here.first, fabric_.domain_ranks());
  const bool leaves_domain = in_domain.size < group.size;
  if (in_domain.size > 1 && graph_.to_nvswitch.empty()) add_local(here, traffic, leaves_domain);
  for (int index = 0; index < here.size; ++index) {
    const int rank = here.member(index);
    if (in_domain.size > 1 && !graph_.to_nvswitch.empty()) {
      add_out(graph_.to_nvswitch[gpu_of(rank)], {.local = 1});
      add_in(graph_.to_nvswitch[gpu_of(rank)], {.local = 1});
    }
    if (leaves_domain) add_network(group, in_domain, traffic, rank);
  }
}

std::vector<LinkShare> NodeLoads::take() {
  std::ranges::sort(shares_, {}, &LinkShare::link);
  std::vector<LinkShare> merged;
  merged.reserve(shares_.size());
  for (const LinkShare& share : shares_) {
    if (merged.empty() || merged.back().link != share.link) merged.push_back({share.link});
    merged.back().local += share.local;
    merged.back().network += share.network;
  }
  return merged;
}

/// After how many members the group sits on domains as it did before.
int pattern_members(const Fabric& fabric, RankGroup group) {
  return fabric.domain_ranks() / std::gcd(group.stride, fabric.domain_ranks());
}

}  // namespace

RankGroup members_near(RankGroup group, int rank, std::int64_t width) {
  const std::int64_t begin = rank / width * width;
  const auto members_before = [&](std::int64_t limit) {
    return static_cast<int>(
        std::min<std::int64_t>(group.size, ceil_div(std::max<std::int64_t>(0, limit - group.first), group.stride)));
  };
  const int skipped = members_before(begin);
  return {group.member(skipped), members_before(begin + width) - skipped, group.stride};
}

int blocks_spanned(RankGroup group, std::int64_t width) {
  return group.stride >= width ? group.size : static_cast<int>(group.last() / width - group.first / width + 1);
}

int most_per_domain(const Fabric& fabric, RankGroup group) {
  int most = 1;
  const int sampled = std::min(group.size, 2 * pattern_members(fabric, group));
  for (int index = 0; index < sampled;) {
    const int members = members_near(group, group.member(index), fabric.domain_ranks()).size;
    most = std::max(most, members);
    index += members;
  }
  return most;
}

std::vector<int> typical_nodes(const Fabric& fabric, RankGroup group) {
  std::vector<int> nodes;
  const auto add_members = [&](int begin, int count) {
    for (int index = std::max(0, begin); index < std::min(group.size, begin + count); ++index) {
      nodes.push_back(group.member(index) / fabric.gpus_per_node());
    }
  };
  const int pattern = pattern_members(fabric, group);
  add_members(0, 2 * pattern);
  add_members(group.size - pattern, pattern);
  for (const Uplinks& tier : fabric.uplinks()) {
    if (!tier.can_limit) continue;
    const int under_first = members_near(group, group.first, std::int64_t{tier.nodes} * fabric.gpus_per_node()).size;
    add_members(under_first - 1, pattern + 1);
  }
  std::ranges::sort(nodes);
  nodes.erase(std::ranges::unique(nodes).begin(), nodes.end());
  return nodes;
}

bool is_relayed(const Fabric& fabric, int from, int to) {
  const NodeGraph& graph = fabric.graph();
  const int sender = from % fabric.gpus_per_node();
  const int relay = to % fabric.gpus_per_node();
  return from / fabric.domain_ranks() != to / fabric.domain_ranks() && fabric.spec().network.gpu_direct &&
         graph.port_of_gpu[sender] != graph.port_of_gpu[relay] && graph.on_nvlink(graph.between_gpus[sender][relay]);
}

std::vector<LinkShare> group_links(const Fabric& fabric, RankGroup group, Traffic traffic, int node) {
  NodeLoads loads(fabric, node);
  if (traffic == Traffic::to_next) {
    loads.add_to_next(group);
  } else {
    loads.add_spread(group, traffic);
  }
  return loads.take();
}

std::vector<LinkShare> send_links(const Fabric& fabric, int from, int to, int node) {
  NodeLoads loads(fabric, node);
  loads.add_send(from, to);
  return loads.take();
}

}  // namespace stepcast
