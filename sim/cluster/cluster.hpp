#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "sim/base/rank_group.hpp"
#include "sim/cluster/gpu.hpp"

namespace stepcast {

struct ClusterChoice;
struct ClusterSpec;
class Fabric;

/// One direction of one link. Ids are dense, from 0 to `Cluster::link_count()`, and depend on the cluster alone.
using LinkId = int;

/// The machine that a job runs on. Immutable, cheap to copy and safe to share between threads. Ranks fill one node
/// after another, and its size costs nothing.
class Cluster {
 public:
  /// Loads the preset or file that `choice` names. A `gpus` of 0 means one node. Throws InputError.
  explicit Cluster(const ClusterChoice& choice);
  /// Takes `spec` in place of `choice.topology`.
  Cluster(ClusterSpec spec, const ClusterChoice& choice);

  const std::string& name() const;
  const Gpu& gpu() const;
  int ranks() const;
  /// How many of each node's GPUs the job uses.
  int gpus_per_node() const;
  int nodes() const;
  int node_of(int rank) const { return rank / gpus_per_node(); }

  /// How many times as long the rank's compute takes: 1 but for a straggler.
  double compute_slowdown(int rank) const;
  /// How late the rank starts the last transfer of a step: 0 but for a straggler.
  double delay_seconds(int rank) const;
  /// In ascending order.
  std::span<const int> straggler_ranks() const;
  /// The nodes that have, or sit under, a slow link, in ascending order.
  std::span<const int> slow_link_nodes() const;
  /// Stragglers and slow links aside, the machine repeats after this many ranks: a node, or a whole number of NVLink
  /// domains and oversubscribed switches where the job spans several. It need not divide `ranks()`.
  int period_ranks() const;

  /// The device memory that NCCL takes on each member for one communicator.
  std::int64_t communicator_bytes(GroupShape shape) const;
  /// The device memory that a process cannot allocate: the driver's reserve and the CUDA context.
  std::int64_t context_bytes() const;

  int link_count() const;
  /// The payload rate that the link can sustain, after any slowdown.
  double link_bytes_per_second(LinkId link) const;
  /// "node 3 nic5 out".
  std::string link_name(LinkId link) const;
  /// The lowest node that the link serves. Only a switch's uplink serves several.
  int first_node_of(LinkId link) const;

  /// For sim/cost and for printing: see cluster_spec.hpp and fabric.hpp.
  const ClusterSpec& spec() const;
  const Fabric& fabric() const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

/// The built-in clusters, in alphabetical order.
std::vector<std::string> preset_names();

/// The part of a transfer that crosses one link, whatever its size: the link carries `local` times the transfer's
/// local bytes plus `network` times its network bytes.
struct LinkShare {
  LinkId link = 0;
  double local = 0;
  double network = 0;
};

}  // namespace stepcast
