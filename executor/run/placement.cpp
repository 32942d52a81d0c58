#include "executor/run/placement.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "sim/job/resolve.hpp"

namespace stepcast::executor {
namespace {

class RenumberedNetwork final : public Network {
 public:
  /// `order` holds the inner network's ranks, by their new numbers.
  RenumberedNetwork(std::unique_ptr<Network> inner, std::vector<int> order)
      : Network(static_cast<int>(std::ranges::find(order, inner->rank()) - order.begin()), inner->size()),
        inner_(std::move(inner)),
        order_(std::move(order)) {
    set_timeout_seconds(inner_->timeout_seconds());
  }
  ~RenumberedNetwork() override {
    if (!is_sound()) inner_->give_up();
  }

  void send(Channel channel, int peer, std::span<const std::byte> message) override {
    inner_->send(channel, order_[peer], message);
  }
  void receive(Channel channel, int peer, std::span<std::byte> message) override {
    inner_->receive(channel, order_[peer], message);
  }
  bool has_settled(Channel channel) override { return inner_->has_settled(channel); }
  void abandon(Channel channel) noexcept override { inner_->abandon(channel); }

 private:
  std::unique_ptr<Network> inner_;
  std::vector<int> order_;
};

/// For each rank, the lowest rank on its host.
std::vector<int> host_leaders(const std::vector<std::string>& hosts) {
  std::map<std::string, int> lowest;
  std::vector<int> leaders;
  leaders.reserve(hosts.size());
  for (const std::string& host : hosts) leaders.push_back(lowest.emplace(host, leaders.size()).first->second);
  return leaders;
}

}  // namespace

void number_by_host(std::unique_ptr<Network>& network) {
  const std::vector<int> leaders = host_leaders(all_gather(*network, host_name()));
  if (std::ranges::is_sorted(leaders)) return;
  std::vector<int> order(leaders.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int rank) { return leaders[rank]; });
  network = std::make_unique<RenumberedNetwork>(std::move(network), std::move(order));
}

int ranks_per_host(Network& network) {
  const std::vector<std::string> hosts = all_gather(network, host_name());
  const auto ranks_on = [&](const std::string& host) { return static_cast<int>(std::ranges::count(hosts, host)); };
  const std::vector<int> leaders = host_leaders(hosts);
  if (!std::ranges::is_sorted(leaders))
    throw InputError("the ranks are dealt to the hosts in turn; let them fill one host after another");
  const int each = ranks_on(hosts.front());
  for (int rank = 0; rank < network.size(); rank += each) {
    if (ranks_on(hosts[rank]) == each) continue;
    throw InputError(fmt::format("{} runs {} of the ranks and {} runs {}; start as many on each node", hosts.front(),
                                 each, hosts[rank], ranks_on(hosts[rank])));
  }
  return each;
}

void follow_placement(JobDraft& draft, int ranks_per_host) {
  Notes unused;
  const ClusterChoice asked = resolve(draft, unused, {.gpus = false}).cluster;
  const int described = Cluster({.topology = asked.topology, .gpus_per_node = asked.gpus_per_node}).gpus_per_node();
  if (ranks_per_host >= described) return;
  draft.set("cluster.gpus_per_node", ranks_per_host, {"the ranks' placement"});
  draft.notes.warnings.push_back(fmt::format("each node runs {} of the ranks and not {}, so that is what is predicted",
                                             ranks_per_host, described));
}

void require_placement(Network& network, const Cluster& cluster) {
  const int found = ranks_per_host(network);
  const int described = std::min(cluster.gpus_per_node(), network.size());
  if (found == described) return;
  throw InputError(
      fmt::format("each node runs {0} of the ranks, but the prediction is for {1}; start {1} on each, or give --set "
                  "cluster.gpus_per_node={0}",
                  found, described));
}

}  // namespace stepcast::executor
