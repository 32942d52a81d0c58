#pragma once

#include <vector>

#include "sim/cluster/cluster.hpp"
#include "sim/cluster/fabric.hpp"

namespace stepcast {

/// How a group's members talk. Rings, trees and reductions in switches all spread as `rings` do: evenly over the
/// links between the members of a domain, and over the NICs beside them.
enum class Traffic { rings, all_pairs, to_next };

/// The members of `group` among the `width` consecutive ranks, aligned to `width`, that hold `rank`. May be empty.
RankGroup members_near(RankGroup group, int rank, std::int64_t width);

/// How many aligned blocks of `width` ranks hold members of `group`.
int blocks_spanned(RankGroup group, std::int64_t width);

/// The most members that `group` has in one domain.
int most_per_domain(const Fabric& fabric, RankGroup group);

/// A few nodes that between them show every way in which the group sits on a node.
std::vector<int> typical_nodes(const Fabric& fabric, RankGroup group);

/// Whether a send across the network first goes by NVLink to the GPU beside the receiver's rail (NCCL's PXN).
bool is_relayed(const Fabric& fabric, int from, int to);

/// The links that a group's members on `node` load, in ascending order. An uplink has that node's part only.
std::vector<LinkShare> group_links(const Fabric& fabric, RankGroup group, Traffic traffic, int node);

/// The same for one send.
std::vector<LinkShare> send_links(const Fabric& fabric, int from, int to, int node);

}  // namespace stepcast
