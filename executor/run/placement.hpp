#pragma once

#include <memory>

#include "executor/network/network.hpp"
#include "sim/cluster/cluster.hpp"
#include "sim/job/draft.hpp"

namespace stepcast::executor {

// Where the launcher has put the ranks. All ranks must call the functions that take a network.

/// Renumbers the ranks so that they fill one host after another, as every plan and prediction takes them to. Rank 0
/// stays rank 0.
void number_by_host(std::unique_ptr<Network>& network);

/// Throws an InputError unless the ranks fill one host after another, with as many on each.
int ranks_per_host(Network& network);

/// Where the ranks use fewer of each node's GPUs than the draft's cluster does, sets `cluster.gpus_per_node`, with a
/// warning.
void follow_placement(JobDraft& draft, int ranks_per_host);

/// Throws an InputError unless the ranks lie on their hosts as the cluster's do on its nodes.
void require_placement(Network& network, const Cluster& cluster);

}  // namespace stepcast::executor
