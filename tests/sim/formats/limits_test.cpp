#include <doctest/doctest.h>
#include <fmt/core.h>

#include "sim/base/document.hpp"
#include "sim/cluster/cluster_file.hpp"
#include "sim/formats/host_list.hpp"
#include "sim/formats/profiler_trace.hpp"
#include "sim/formats/topology_facts.hpp"
#include "tests/sim/formats/read_job.hpp"

namespace stepcast::testing {
namespace {

/// `pattern` so many times, with the count so far in place of each {0}.
std::string repeated(std::string_view pattern, int times) {
  std::string text;
  for (int index = 0; index < times; ++index) text += fmt::format(fmt::runtime(pattern), index);
  return text;
}

std::string topology_error(const std::string& text) {
  return input_error_of([&] { read_topology_file(text, "t"); });
}

// Each of these ends in bad syntax, which a reader that went on past the limit would report instead.
TEST_CASE("a job's file is refused where it passes a limit") {
  check_mentions(error_reading("{" + repeated("\"k{0}\": 1,", 10'001) + "!"), {"limit of 10,000 keys"});
  check_mentions(error_reading(R"({"model": {"Tensors": [)" + repeated("0,", 200'001) + "!"), {"limit of 200000"});
  CHECK(parse_json("{" + repeated("\"k{0}\": 1,", 10'001) + "\"last\": 2}", "f").at("last") == Value(2));
}

TEST_CASE("JSON's values and levels are counted exactly") {
  std::string commas = "[0";
  for (int value = 1; value < max_document_nodes; ++value) commas += ",0";
  check_mentions(error_reading(commas + "!"), {"limit of 4000000 values"});
  check_mentions(error_reading(commas.substr(0, commas.size() - 2) + "!"), {"not valid JSON"});
  check_mentions(error_reading("[0,\n" + std::string(64, '[')), {"input:2", "limit of 64"});
  const std::string brackets(100, '[');
  const std::string deepest = std::string(63, '[') + "[ /*" + brackets + "*/ ]" + std::string(63, ']');
  CHECK_NOTHROW(parse_json(deepest, "f"));
  CHECK(parse_json("[\"\\\"" + brackets + "\" //" + brackets + "\n]", "f").at("0") == Value('"' + brackets));
}

TEST_CASE("a repeated key is found in a mapping of any size") {
  for (int keys = 1; keys < 40; ++keys) {
    for (const int again : {0, keys - 1}) {
      const std::string text = "{" + repeated("\"k{0}\": 1,", keys) + fmt::format("\"k{}\": 1}}", again);
      check_mentions(error_reading(text), {"given twice"});
    }
  }
}

TEST_CASE("whatever a script copies or searches counts as work") {
  const std::string large = "#!/bin/bash\nA=x; for i in " + repeated("{0} ", 20) + "; do A=$A$A; done\n";
  for (const char* body : {": ${#A}", ": ${A:+x}", ": ${A#}", "A=1 true", "f() { local A; }; f"}) {
    CAPTURE(body);
    check_mentions(error_reading(large + fmt::format("while :; do {}; done", body)), {"limit of work"});
  }
  const std::string launches = "for i in " + repeated("{0} ", 100) + "; do t --num-layers 2 $B; done";
  check_mentions(error_reading(large + "export A; " + launches), {"limit of work"});
  check_mentions(error_reading(large + "B=$(($A.)); " + launches), {"limit of work"});
  check_mentions(error_reading(large + "read -d '' " + repeated("V{0} ", 100) + "<<< $A"), {"limit of work"});
  check_mentions(error_reading("#!/bin/bash\nset -- " + repeated("{0} ", 50'000) + "\nwhile :; do shift; done"),
                 {"limit of work"});
}

TEST_CASE("interpolations that go round in circles count as work") {
  const std::string cycles = "trainer: {devices: 8}\nmodel:\n" + repeated(" k{0}: ${{.k{0}}}\n", 1000);
  check_mentions(error_reading(cycles), {"interpolations expand past their limit"});
}

TEST_CASE("XML cannot hide its depth from the check") {
  for (const char* level : {"<a><![CDATA[></a>]]>", "<a><!--></a>-->", "<a><?x ></a>?>"}) {
    check_mentions(topology_error(repeated(level, 100'000)), {"t:1", "nested too deeply"});
  }
  check_mentions(topology_error("<a\">" + repeated("<b>", 100'000) + "<a\"/>"), {"t:1", "not valid XML"});
  check_mentions(topology_error(repeated("<a><!DOCTYPE [></a>]>", 100'000)), {"t:1", "not valid XML"});
  check_mentions(topology_error("<!DOCTYPE a [<!ENTITY b 'c'>]><a>&b;</a>"), {"t:1", "DOCTYPE"});
  check_mentions(topology_error("<system>" + std::string(4 << 20, ' ') + "</system>"), {"limit of 4 MiB"});
}

TEST_CASE("a Slurm file is counted before it is expanded") {
  check_mentions(topology_error("SwitchName=a Nodes=n[0-999][0-999][0-999]"), {"t:1", "too many nodes"});
  check_mentions(topology_error("SwitchName=a Nodes=n[0-9223372036854775807]"), {"t:1", "too many nodes"});
  check_mentions(topology_error("BlockName=a Nodes=n[0-1048576]"), {"t:1", "too many nodes"});
  check_mentions(topology_error(repeated("SwitchName=s{0} Nodes=n{0}\n", 20'001)), {"t:20001", "20000 switches"});
  check_mentions(topology_error("SwitchName= BlockSizes=1"), {"no line has"});
  CHECK(expand_host_list("a[8-9],,b", 3, {}).size() == 3);
  check_mentions(input_error_of([] { expand_host_list("a[8-9],b,c", 3, {}); }), {"too many"});
  const std::string wide = repeated("SwitchName=l{0} Nodes=n{0}\nSwitchName=top{0} Switches=mid\n", 5000);
  CHECK(read_topology_file(wide + "SwitchName=mid Switches=l[0-4999]", "t")->switches->nodes == 5000);
}

TEST_CASE("topology files give no cluster that a cluster file could not hold") {
  Notes notes;
  const TopologyFacts blocks = read_topology_file("BlockName=a Nodes=n[1-559]", "t").value();
  check_mentions(input_error_of([&] { cluster_from_facts(blocks, load_cluster_spec("gb200-nvl72"), notes); }),
                 {"the topology files", "nvlink.domain_nodes is 559"});
}

TEST_CASE("a cluster file lists a bounded number of sources") {
  const std::string text = "extends: dgx-h100\nsources:\n" + repeated("  s{0}: x\n", 1001);
  check_mentions(input_error_of([&] { read_cluster_spec(parse_document(text, "c"), "c"); }), {"first 1000 sources"});
}

TEST_CASE("a trace cannot fill the memory") {
  const ScratchFolder folder;
  const auto error = [&](const std::string& text) {
    return input_error_of([&] { read_profiler_trace(folder.write("t.json", text)); });
  };
  check_mentions(error("{\"traceEvents\": [" + std::string(17 << 20, ' ')), {"t.json:1", "limit of 16 MiB"});
  check_mentions(error("{\"traceEvents\": [\"" + std::string(17 << 20, 'x')), {"t.json:1", "limit of 16 MiB"});
  // Each GPU has its own list of the steps.
  const std::string event =
      R"({{"ph":"X","cat":"kernel","pid":{0},"ts":1}},{{"ph":"X","name":"ProfilerStep#1","ts":1}},)";
  check_mentions(error("[" + repeated(event, 9000) + "{}]"), {"limit of 1 GiB"});
  const auto sparse = folder.write("sparse.json", "{\"traceEvents\": [");
  std::filesystem::resize_file(sparse, (std::uintmax_t{16} << 30) + 1);
  check_mentions(input_error_of([&] { read_profiler_trace(sparse); }), {"limit of 16 GiB"});
}

}  // namespace
}  // namespace stepcast::testing
