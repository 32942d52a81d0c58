#include <doctest/doctest.h>

#include "sim/base/document.hpp"
#include "sim/cluster/cluster_file.hpp"
#include "sim/formats/profiler_trace.hpp"
#include "sim/formats/topology_facts.hpp"
#include "tests/sim/formats/read_job.hpp"

namespace stepcast::testing {
namespace {

std::string seed(const std::string& name) { return read_text_file(source_folder() / "tests/fuzz/seeds" / name); }

Value cluster_of(const std::string& text) {
  const ScratchFolder folder;
  return to_cluster_file(load_cluster_spec(folder.write("ours", text)));
}

TEST_CASE("a cluster file may be pasted, in any letter case, and may name its schema") {
  const Value plain = cluster_of(R"({"extends": "dgx-h100", "network": {"nic_gbps": 200}})");
  CHECK(plain.at("network.nic_gbps") == Value(200));
  CHECK(cluster_of(R"({"$schema": "s.json", "Extends": "DGX-H100", "NETWORK": {"NIC_Gbps": "2e2"}})") == plain);
  CHECK(cluster_of("```yaml\n\x1b[1mextends\x1b[0m:\u00a0dgx-h100\nnetwork: {nic_gbps: 200.0}\n```") == plain);
  CHECK(is_cluster_file(parse_document("EXTENDS: dgx-h100", "f")));
}

TEST_CASE("a topology may stand between the command that printed it and the next prompt") {
  const std::string above = "Our cluster\n$ cat topology\n";
  CHECK(read_topology_file(above + seed("nccl_xml/dump.xml") + "<me@host>$ ", "t")->node->gpus == 2);
  CHECK(read_topology_file("\x1b[0m" + seed("nccl_xml/dump.xml"), "t")->node->gpus == 2);
  const std::string declared = "\n<?xml version='1.0' encoding='UTF-16'?>\n<!-- caf\xe9 -->\n";
  CHECK(read_topology_file(declared + seed("nccl_xml/dump.xml"), "t")->node->gpus == 2);
  check_mentions(input_error_of([&] { read_topology_file(declared + "<system><cpu>", "t"); }), {"t:4", "inside <cpu>"});
  CHECK(read_topology_file(above + seed("slurm/tree.conf"), "t")->switches->nodes == 8);
  CHECK(read_topology_file(above + seed("smi_matrix/mesh.txt"), "t")->node->gpus == 3);
  check_mentions(input_error_of([&] { read_topology_file(above + "<system>\n</cpu>", "t"); }), {"t:4"});
  check_mentions(input_error_of([&] { read_topology_file("SwichName=a Nodes=b\n" + seed("slurm/tree.conf"), "t"); }),
                 {"t:1", "SwichName"});
}

TEST_CASE("a trace keeps its names in UTF-8 and in UTF-16") {
  const std::string before = R"({"traceEvents": [/* one */ {"ph": "X", "cat": "kernel", "ts": "1e1", "name": ")";
  std::string utf16 = "\xff\xfe";
  for (const char letter : before + "\xe9\"}]}") utf16 += {letter, '\0'};
  // The accent lies across the end of the first piece that is read.
  const std::string padding((1 << 18) - before.size() - 1, ' ');
  const ScratchFolder folder;
  for (const std::string& bytes : {"\xef\xbb\xbf" + before + "é\"}]}", padding + before + "é\"}]}", utf16}) {
    const RankTrace trace = read_profiler_trace(folder.write("t.json", bytes)).at(0);
    CHECK(trace.names == std::vector<std::string>{"é"});
    CHECK(trace.work.at(0).start_us == 10);
  }
  CHECK(is_trace_file(folder.write("t.json", utf16)));
  CHECK(is_trace_file(folder.write("t.json", "// rank 0\n" + before)));
}

}  // namespace
}  // namespace stepcast::testing
