#include "viewer/cluster_map.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "sim/base/units.hpp"
#include "sim/cluster/fabric.hpp"
#include "sim/cost/collective_cost.hpp"
#include "sim/plan/calls.hpp"

namespace stepcast::viewer {
namespace {

/// Counted downwards from the network.
float level_of(DeviceKind kind) {
  switch (kind) {
    case DeviceKind::network: return 0;
    case DeviceKind::nic: return 1;
    case DeviceKind::cpu: return 1.65F;
    case DeviceKind::pcie_switch: return 2.3F;
    case DeviceKind::gpu: return 3.2F;
    case DeviceKind::nvswitch: break;
  }
  return 4.2F;
}

/// GPUs and NICs spread evenly. A switch or a CPU stands over the mean of the devices that lead out to it.
void place_devices(const NodeGraph& graph, ClusterMap& map) {
  for (const Device& device : graph.devices) {
    const auto alike = [&](const Device& other) { return other.kind == device.kind; };
    const auto before = std::count_if(graph.devices.data(), &device, alike);
    map.devices.push_back({.name = device.name,
                           .x = (before + 0.5F) / std::ranges::count_if(graph.devices, alike),
                           .y = level_of(device.kind),
                           .is_gpu = device.kind == DeviceKind::gpu,
                           .is_bar = device.kind == DeviceKind::network || device.kind == DeviceKind::nvswitch});
  }
  for (const DeviceKind kind : {DeviceKind::pcie_switch, DeviceKind::cpu}) {
    for (int index = 0; index < std::ssize(graph.devices); ++index) {
      if (graph.devices[index].kind != kind) continue;
      float sum = 0;
      int count = 0;
      for (const Wire& wire : graph.wires) {
        if (wire.to != index || wire.kind != WireKind::pcie) continue;
        sum += map.devices[wire.from].x;
        ++count;
      }
      if (count > 0) map.devices[index].x = sum / count;
    }
  }
}

void add_tiers(const Fabric& fabric, ClusterMap& map) {
  const std::vector<Device>& devices = fabric.graph().devices;
  auto below = static_cast<int>(std::ranges::find(devices, DeviceKind::network, &Device::kind) - devices.begin());
  for (const Uplinks& tier : fabric.uplinks()) {
    map.devices[below].name = fmt::format("{} switches, each over {} nodes", tier.name, tier.nodes);
    map.devices.push_back(
        {.name = "the rest of the network", .x = 0.5F, .y = map.devices[below].y - 0.7F, .is_bar = true});
    const int above = static_cast<int>(map.devices.size()) - 1;
    map.links.push_back(
        {tier.name + " uplink", below, above, tier.bytes_per_second.empty() ? 0 : tier.bytes_per_second.front()});
    below = above;
  }
}

int index_of_link(const Fabric& fabric, LinkId link) {
  if (link < 0) return -1;
  const std::vector<Wire>& wires = fabric.graph().wires;
  if (const Wire* wire = fabric.wire(link)) return static_cast<int>(wire - wires.data());
  const auto tiers_before =
      std::ranges::count_if(fabric.uplinks(), [&](const Uplinks& tier) { return tier.first_link <= link; });
  return static_cast<int>(std::ssize(wires) + tiers_before - 1);
}

std::int64_t bytes_in(const IssuedCall& call) { return call.elements * bytes_of(call.type); }

void add_traffic(const Cluster& cluster, const Plan& plan, const Environment& env, ClusterMap& map) {
  std::map<CommunicatorId, std::pair<IssuedCall, int>> largest;
  for (const IssuedCall& call : issued_calls(plan, plan.programs.front())) {
    auto& [so_far, count] = largest[call.communicator];
    if (count++ == 0 || bytes_in(call) > bytes_in(so_far)) so_far = call;
  }
  for (const auto& [id, counted] : largest) {
    const auto& [call, count] = counted;
    const Communicator& communicator = plan.communicators[id];
    if (communicator.shape.size == 1) continue;
    const RankGroup group = communicator.shape.group_of(0);
    const CollectivePrice price = call.op == CollectiveOp::sendrecv
                                      ? SendCost(cluster, 0, group.member(1), env).price(bytes_in(call))
                                      : CommunicatorCost(cluster, group, env, communicator.max_channels)
                                            .price({call.op, bytes_in(call), call.type});
    map.traffic.push_back({.communicator = communicator.name,
                           .ranks = group.size,
                           .call = fmt::format("{} of {}", name_of(call.op), format_bytes(bytes_in(call))),
                           .algorithm = fmt::format("{}, {}", name_of(price.algorithm), name_of(price.protocol)),
                           .seconds = price.seconds(),
                           .calls = count,
                           .limit = describe_limit(cluster, price),
                           .limiting_link = index_of_link(cluster.fabric(), price.limiting_link)});
  }
  std::ranges::stable_sort(map.traffic, std::greater{},
                           [](const ClusterMap::Traffic& one) { return one.seconds * one.calls; });
}

}  // namespace

ClusterMap map_cluster(const Cluster& cluster, const Plan& plan, const Environment& env) {
  const Fabric& fabric = cluster.fabric();
  ClusterMap map;
  place_devices(fabric.graph(), map);
  for (const Wire& wire : fabric.graph().wires)
    map.links.push_back({wire.name, wire.from, wire.to, wire.raw_bytes_per_second});
  add_tiers(fabric, map);
  const float top = std::ranges::min(map.devices, {}, &ClusterMap::Device::y).y;
  for (ClusterMap::Device& device : map.devices) device.y = (device.y - top) / (level_of(DeviceKind::nvswitch) - top);
  add_traffic(cluster, plan, env, map);
  return map;
}

}  // namespace stepcast::viewer
