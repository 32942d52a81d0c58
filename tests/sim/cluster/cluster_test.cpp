#include "sim/cluster/cluster.hpp"

#include <doctest/doctest.h>

#include <set>

#include "sim/base/document.hpp"
#include "sim/base/units.hpp"
#include "sim/cluster/cluster_file.hpp"
#include "sim/cluster/drawing.hpp"
#include "sim/cluster/routing.hpp"
#include "sim/job/job.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/paths.hpp"

namespace stepcast {
namespace {

using testing::check_mentions;
using testing::input_error_of;
using Names = std::set<std::string>;

ClusterSpec spec_from(std::string_view text) { return read_cluster_spec(parse_document(text, "c.json"), "c.json"); }

Names names_of(const Cluster& cluster, const std::vector<LinkShare>& shares) {
  Names names;
  for (const LinkShare& share : shares) names.insert(cluster.link_name(share.link));
  return names;
}

TEST_CASE("every preset loads, names its sources, and survives being written") {
  for (const std::string& name : preset_names()) {
    CAPTURE(name);
    const ClusterSpec spec = load_cluster_spec(name);
    CHECK(spec.sources.size() >= 5);
    const Value whole = to_cluster_file(spec);
    CHECK(to_cluster_file(spec_from(to_json(whole))) == whole);
    CHECK(to_cluster_file(spec_from(to_json(to_short_cluster_file(spec)))) == whole);
    check_mentions(draw_tree(spec), {"gpu0", "nic0", spec.gpu.name});
    check_mentions(draw_dot(spec), {"graph \"", " -- "});
  }
}

TEST_CASE("a file extends a preset or another file, and changes one number") {
  const testing::ScratchFolder folder;
  folder.write("base.yaml", "extends: dgx-h100\nnetwork: {nic_gbps: 200}\nnccl: {launch_us: 9}\n");
  const auto top = folder.write("top.json", R"({"extends": "base.yaml", "memory": {"communicator_mib": 100}})");
  const Cluster cluster({.topology = top.string()});
  CHECK(cluster.name() == "top");
  CHECK(cluster.gpu().sm_count == 132);
  CHECK(cluster.spec().network.nic_bytes_per_second == 25e9);
  CHECK(cluster.spec().nccl.launch_us == 9);
  CHECK(cluster.spec().nccl.nvls_us == load_cluster_spec("dgx-h100").nccl.nvls_us);
  CHECK(cluster.communicator_bytes({8, 1}) == 100 * mebibyte);
  CHECK(cluster.communicator_bytes({2, 1}) == 544 * mebibyte);
  CHECK(cluster.communicator_bytes({1, 1}) == 0);
}

TEST_CASE("another kind of network brings its own constants") {
  const ClusterSpec sockets = spec_from(R"({"extends": "dgx-h100", "network": {"kind": "tcp"}})");
  CHECK(sockets.nccl.network_hop_us == load_cluster_spec("pcie-workstation").nccl.network_hop_us);
  CHECK(sockets.nccl.launch_us == load_cluster_spec("dgx-h100").nccl.launch_us);
  const std::vector<Setting> settings{{"network.kind", "tcp", {"--set"}}};
  CHECK(with_settings(load_cluster_spec("dgx-h100"), settings).nccl.network_hop_us == sockets.nccl.network_hop_us);
}

TEST_CASE("a bad cluster file names the place and the fix") {
  const auto error_of = [](std::string_view text) { return input_error_of([&] { spec_from(text); }); };
  check_mentions(error_of("extends: dgx-h100\nnetwork:\n  nic_gbs: 3\n"), {"c.json:3", "network.nic_gbps"});
  check_mentions(error_of("extends: dgx-h10\n"), {"c.json:1", "dgx-h100"});
  check_mentions(error_of("version: 2\nextends: dgx-h100\n"), {"newer"});
  check_mentions(error_of("gpu: {sms: 4}\nnode: {gpus: 2}\n"), {"gpu.memory_gib is missing"});
  check_mentions(error_of("extends: dgx-h100\nnccl: {nic_efficiency: 1.2}\n"), {"c.json:2", "nic_efficiency"});
  check_mentions(error_of("extends: abci-v100\nnode: {layout: [{gpus: [0, 1, 3]}]}\n"), {"GPU 2 is disconnected"});
  check_mentions(error_of("extends: dgx-1\nnode: {gpus: 4}\n"), {"nvlink.mesh"});
  check_mentions(error_of("extends: dgx-h100\nnetwork: {tiers: [{nodes: 4}, {nodes: 6}]}\n"), {"multiple"});

  const testing::ScratchFolder folder;
  const auto loop = folder.write("loop.json", R"({"extends": "loop.json"})");
  check_mentions(input_error_of([&] { load_cluster_spec(loop.string()); }), {"circle"});
}

TEST_CASE("a job that the cluster cannot hold is refused") {
  const auto error_of = [](std::string_view text, const ClusterChoice& choice) {
    return input_error_of([&] { return Cluster(spec_from(text), choice); });
  };
  check_mentions(error_of("{extends: dgx-h100, network: {nics_per_node: 0}}", {.gpus = 16}),
                 {"node 1", "disconnected"});
  CHECK(error_of("{extends: dgx-h100, network: {nics_per_node: 0}}", {.gpus = 8}) == "no error");
  check_mentions(error_of("{extends: dgx-h100, network: {nodes: 2}}", {.gpus = 24}), {"3 nodes", "has 2"});
  check_mentions(error_of("extends: dgx-h100", {.gpus = 8, .stragglers = {{8, 2}}}), {"rank 8"});
  check_mentions(error_of("extends: dgx-h100", {.gpus = 8, .slow_links = {{0, "nic9", 2}}}), {"nic9", "nic7"});
}

TEST_CASE("a slow link slows both its directions and nothing else") {
  const Cluster healthy({.topology = "aws-p5", .gpus = 32});
  const Cluster sick({.topology = "aws-p5", .gpus = 32, .stragglers = {{5, 1.5}}, .slow_links = {{2, "nic6", 4}}});
  Names slowed;
  for (LinkId link = 0; link < sick.link_count(); ++link) {
    if (sick.link_bytes_per_second(link) == healthy.link_bytes_per_second(link)) continue;
    CHECK(sick.link_bytes_per_second(link) == healthy.link_bytes_per_second(link) / 4);
    slowed.insert(sick.link_name(link));
  }
  CHECK(slowed == Names{"node 2 nic4-7 in", "node 2 nic4-7 out"});
  CHECK(sick.slow_link_nodes().size() == 1);
  CHECK(sick.compute_slowdown(5) == 1.5);
  CHECK(sick.compute_slowdown(4) == 1);
}

TEST_CASE("the machine repeats by node, NVLink domain or oversubscribed switch") {
  CHECK(Cluster({.topology = "dgx-h100", .gpus = 100'000}).period_ranks() == 8);
  CHECK(Cluster({.topology = "gb200-nvl72", .gpus = 64}).period_ranks() == 4);
  CHECK(Cluster({.topology = "gb200-nvl72", .gpus = 288}).period_ranks() == 72);
  const ClusterSpec tapered = spec_from("{extends: dgx-h100, network: {tiers: [{nodes: 4, oversubscription: 2}]}}");
  CHECK(Cluster(tapered, {.gpus = 128}).period_ranks() == 32);
}

TEST_CASE("routes follow the graph") {
  const auto route = [](const char* preset, int gpus, int from, int to) {
    const Cluster cluster({.topology = preset, .gpus = gpus});
    return names_of(cluster, send_links(cluster.fabric(), from, to, cluster.node_of(from)));
  };
  CHECK(route("dgx-h100", 8, 1, 2) == Names{"node 0 nvlink1 out", "node 0 nvlink2 in"});
  CHECK(route("dgx-h100", 16, 3, 11) == Names{"node 0 nic3 out"});
  CHECK(route("dgx-h100", 16, 3, 12) == Names{"node 0 nvlink3 out", "node 0 nvlink4 in", "node 0 nic4 out"});
  CHECK(route("gb200-nvl72", 72, 0, 70) == Names{"node 0 nvlink0 out"});
  CHECK(route("dgx-1", 8, 0, 5) == Names{"node 0 nvlink0-1 out", "node 0 nvlink1-5 out"});
  CHECK(route("pcie-workstation", 4, 0, 3) == Names{"node 0 pcie-gpu0 out", "node 0 pcie-gpu3 in"});
}

TEST_CASE("counting a group's members agrees with listing them") {
  for (const RankGroup group : {RankGroup{0, 40, 1}, {5, 17, 3}, {2, 9, 8}, {7, 6, 20}, {70, 30, 2}}) {
    for (const int width : {1, 4, 8, 72}) {
      std::multiset<int> blocks;
      for (int index = 0; index < group.size; ++index) blocks.insert(group.member(index) / width);
      CHECK(blocks_spanned(group, width) == std::ssize(std::set(blocks.begin(), blocks.end())));
      for (int rank = 0; rank < 200; rank += width) {
        CHECK(members_near(group, rank, width).size == static_cast<int>(blocks.count(rank / width)));
      }
    }
  }
}

}  // namespace
}  // namespace stepcast
