#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "sim/cluster/cluster.hpp"
#include "sim/cluster/cluster_spec.hpp"
#include "sim/cluster/node_graph.hpp"

namespace stepcast {

struct SlowLink;

/// The uplinks of one tier's switches.
struct Uplinks {
  std::string name;
  int nodes = 0;  ///< Under each switch.
  int rails = 1;  ///< Switches side by side over the same nodes.
  LinkId first_link = 0;
  std::vector<double> bytes_per_second;  ///< By rail.
  bool can_limit = false;
};

/// Every link of a job's nodes: one node's graph repeated, and the switch tiers above. Nothing is stored for each node.
class Fabric {
 public:
  /// The job takes `segment_nodes` of each NVLink domain, or with 0 all. Throws InputError on a slow link that does not
  /// exist.
  Fabric(ClusterSpec spec, int ranks, int gpus_per_node, std::span<const SlowLink> slow_links, int segment_nodes = 0);

  const ClusterSpec& spec() const { return spec_; }
  const NodeGraph& graph() const { return graph_; }
  int ranks() const { return ranks_; }
  int gpus_per_node() const { return gpus_per_node_; }
  int nodes() const { return nodes_; }
  /// How many of the job's nodes share an NVLink domain.
  int domain_nodes() const { return domain_nodes_; }
  /// How many consecutive ranks reach each other without the network: a node, or an NVLink domain.
  int domain_ranks() const { return gpus_per_node_ * domain_nodes_; }
  std::span<const Uplinks> uplinks() const { return uplinks_; }
  std::span<const int> slow_link_nodes() const { return slow_link_nodes_; }

  int link_count() const { return link_count_; }
  LinkId link_on(int node, Way way) const { return node * ways_ + way; }
  /// The uplink, outward, that carries what `node` sends through `port`. `reversed` gives the other direction.
  static LinkId uplink_of(const Uplinks& tier, int node, int port);
  /// The wire behind a link, or null for an uplink.
  const Wire* wire(LinkId link) const;
  /// False for a PCIe link that only feeds slower NICs; transfers leave those out of their lists.
  bool can_limit(Way way) const { return can_limit_[wire_of(way)]; }

  double healthy_bytes_per_second(LinkId link) const;
  double slowdown(LinkId link) const;
  std::string link_name(LinkId link) const;
  int first_node_of(LinkId link) const;

 private:
  void add_uplinks();
  void mark_limiting_wires();
  void slow_down(const SlowLink& slow);
  const Uplinks& tier_of(LinkId link) const;

  ClusterSpec spec_;
  NodeGraph graph_;
  int ranks_;
  int gpus_per_node_;
  int nodes_;
  int domain_nodes_;
  int ways_;
  int link_count_;
  std::vector<double> wire_bytes_per_second_;
  std::vector<bool> can_limit_;
  std::vector<Uplinks> uplinks_;
  std::map<LinkId, double> slowdowns_;  ///< By outward link.
  std::vector<int> slow_link_nodes_;
};

}  // namespace stepcast
