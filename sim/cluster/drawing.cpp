#include "sim/cluster/drawing.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "sim/base/quoting.hpp"
#include "sim/base/units.hpp"
#include "sim/cluster/node_graph.hpp"

namespace stepcast {
namespace {

struct Branch {
  std::string label;
  std::vector<Branch> children;
};

std::string rate_of(const Wire& wire) {
  return wire.kind == WireKind::nic ? fmt::format("{:g} Gb/s", wire.raw_bytes_per_second * 8 / 1e9)
                                    : fmt::format("{:.4g} GB/s", wire.raw_bytes_per_second / 1e9);
}

std::string link_label(const Wire& wire) { return fmt::format("[{} {}]", wire.name, rate_of(wire)); }

/// A device and what hangs from it by PCIe, away from `parent`.
Branch pcie_branch(const NodeGraph& node, int device, int parent, const Wire* uplink) {
  Branch branch{node.devices[device].name + (uplink ? "  " + link_label(*uplink) : "")};
  for (const Wire& wire : node.wires) {
    if (wire.from != device && wire.to != device) continue;
    const int other = wire.from == device ? wire.to : wire.from;
    if (wire.kind != WireKind::pcie && wire.from == device) branch.label += " " + link_label(wire);
    if (wire.kind == WireKind::pcie && other != parent)
      branch.children.push_back(pcie_branch(node, other, device, &wire));
  }
  return branch;
}

std::string nvlink_summary(const NvlinkSpec& nvlink) {
  if (nvlink.kind == NvlinkKind::none) return "no NVLink";
  return fmt::format("{} NVLinks of {:g} GB/s a GPU, {}{}", nvlink.links_per_gpu, nvlink.link_bytes_per_second / 1e9,
                     nvlink.kind == NvlinkKind::mesh ? "in a mesh" : "to an NVSwitch",
                     nvlink.domain_nodes > 1 ? fmt::format(" that joins {} nodes", nvlink.domain_nodes) : "");
}

std::string network_summary(const NetworkSpec& network) {
  std::string summary = fmt::format("{} network", name_of(network.kind));
  if (network.nodes > 0) summary += fmt::format(" of {} nodes", network.nodes);
  if (network.sharp) summary += ", with SHARP";
  if (!network.gpu_direct) summary += ", without GPUDirect";
  return summary;
}

std::string tier_summary(const NetworkSpec& network, const Tier& tier) {
  return fmt::format(
      "{}: {} nodes each{}, {}", tier.name, tier.nodes,
      network.rail_optimized && &tier == &network.tiers.front() ? ", a switch for each rail" : "",
      tier.oversubscription > 1 ? fmt::format("oversubscribed {:g}:1", tier.oversubscription) : "non-blocking");
}

void append(const Branch& branch, const std::string& indent, std::string& text) {
  text += branch.label + "\n";
  for (const Branch& child : branch.children) {
    const bool last = &child == &branch.children.back();
    text += indent + (last ? "`- " : "|- ");
    append(child, indent + (last ? "   " : "|  "), text);
  }
}

}  // namespace

std::string draw_tree(const ClusterSpec& spec) {
  const NodeGraph node(spec);
  Branch tree{fmt::format("node: {} x {} ({} SMs, {}); {}", spec.node.gpus, spec.gpu.name, spec.gpu.sm_count,
                          format_bytes(spec.gpu.memory_bytes), nvlink_summary(spec.nvlink))};
  for (int device = 0; device < std::ssize(node.devices); ++device) {
    if (node.devices[device].kind == DeviceKind::cpu) tree.children.push_back(pcie_branch(node, device, -1, nullptr));
  }
  const auto put_under = [&](std::string label) {
    Branch parent{std::move(label)};
    parent.children.push_back(std::move(tree));
    tree = std::move(parent);
  };
  for (const Tier& tier : spec.network.tiers) put_under(tier_summary(spec.network, tier));
  put_under(network_summary(spec.network));
  std::string text;
  append(tree, "", text);
  return text;
}

std::string draw_dot(const ClusterSpec& spec) {
  constexpr std::array shapes{"box", "hexagon", "diamond", "box3d", "component", "ellipse"};
  constexpr std::array colours{"darkgreen", "gray40", "black", "blue"};
  const NodeGraph node(spec);
  std::string text = fmt::format("graph {0} {{\n  label={0};\n", dot_string(spec.name));
  for (int index = 0; index < std::ssize(node.devices); ++index) {
    const Device& device = node.devices[index];
    std::string label = device.name;
    if (device.kind == DeviceKind::network) {
      const auto& tiers = spec.network.tiers;
      label = tiers.empty() ? network_summary(spec.network) : tier_summary(spec.network, tiers.front());
      for (std::size_t level = 1; level <= tiers.size(); ++level) {
        const std::string above =
            level < tiers.size() ? tier_summary(spec.network, tiers[level]) : network_summary(spec.network);
        text += fmt::format("  t{0} [label={1}];\n  {2} -- t{0};\n", level, dot_string(above),
                            level == 1 ? fmt::format("d{}", index) : fmt::format("t{}", level - 1));
      }
    }
    text +=
        fmt::format("  d{} [label={}, shape={}];\n", index, dot_string(label), shapes[static_cast<int>(device.kind)]);
  }
  for (const Wire& wire : node.wires) {
    text += fmt::format("  d{} -- d{} [label={}, tooltip={}, color={}];\n", wire.from, wire.to,
                        dot_string(rate_of(wire)), dot_string(wire.name), colours[static_cast<int>(wire.kind)]);
  }
  return text + "}\n";
}

}  // namespace stepcast
