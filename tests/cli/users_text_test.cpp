#include <doctest/doctest.h>

#include "sim/base/document.hpp"
#include "sim/base/files.hpp"
#include "sim/base/text.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/paths.hpp"
#include "tests/support/process.hpp"

namespace stepcast::testing {
namespace {

using Words = std::vector<std::string>;

const std::string name = "=é<b>\"'\\\x1b[2J\u009b\x7f";

/// A job whose file, tensor, cluster, GPU and tier all have that name.
std::string awkward_job(const ScratchFolder& folder) {
  const Value tiers = Value::List{Value::Object{{"name", name}, {"nodes", 2}}};
  const std::string cluster =
      folder.write(name + ".cluster", to_json(Value::Object{{"extends", "dgx-h100"},
                                                            {"name", name},
                                                            {"gpu", Value::Object{{"name", name}}},
                                                            {"network", Value::Object{{"tiers", tiers}}}}));
  const Value tensors = Value::List{Value::Object{{"name", name}, {"elements", 1 << 20}, {"backward_us", 50}}};
  return folder.write(name, to_json(Value::Object{{"model", Value::Object{{"tensors", tensors}}},
                                                  {"cluster", Value::Object{{"topology", cluster}, {"gpus", 8}}},
                                                  {"optimizer", Value::Object{{"kind", "ddp"}}}}));
}

void check_harmless(const std::string& text) {
  CHECK_FALSE(text.empty());
  CHECK(printable(text) == text);
}

TEST_CASE("no command passes a name's control characters to the terminal") {
  const ScratchFolder folder;
  const std::string job = awkward_job(folder);
  for (Words words : {Words{"explain", job}, Words{"plan", job}, Words{"simulate", job}, Words{"tune", job},
                      Words{"collective", job}, Words{"topology", job + ".cluster"}}) {
    for (int round = 0; round < 2; ++round, words.emplace_back("--json")) {
      CAPTURE(join(words, " "));
      const Finished done = run_stepcast(words);
      CHECK(done.status == 0);
      check_harmless(done.out + done.err);
    }
  }
  check_harmless(run_stepcast({"explain", job + ".absent"}).err);
  CHECK(run_stepcast({"explain", job, "--json"}).json().at("job.model.tensors.0.name") == Value(name));
  check_mentions(run_stepcast({"topology", job + ".cluster", "--dot"}).out, {R"(label="=é<b>\"'\\?[2J??";)"});
}

TEST_CASE("a trace's names stay text in the terminal, in a page and in the trace written from it") {
  const ScratchFolder folder;
  const Value event =
      Value::Object{{"ph", "X"}, {"cat", "kernel"}, {"name", "é\"\\\x1b\u009b"}, {"tid", name}, {"ts", 1}, {"dur", 5}};
  const std::string trace = folder.write(name, to_json(Value::Object{{"traceEvents", Value::List{event}}}));
  const Finished done =
      run_stepcast({"diagnose", trace, "--html", folder.path() / "page", "--trace", folder.path() / "again"});
  check_harmless(done.out + done.err);
  const std::string page = read_text_file(folder.path() / "page");
  check_harmless(page);
  CHECK(page.find("<b>") == std::string::npos);
  CHECK(parse_json(read_text_file(folder.path() / "again"), "again").at("traceEvents.4.name") == event.at("name"));
}

TEST_CASE("a sweep's values stay text in its table and its plot") {
  const ScratchFolder folder;
  const std::string cluster = folder.write("<b>&.json", R"({"extends": "dgx-h100"})");
  const Finished done = run_stepcast({"sweep", source_folder() / "examples/bert-large.yaml", "--csv", "--svg",
                                      folder.path() / "plot", "--over", "cluster.topology==1+1," + cluster});
  check_mentions(done.out + done.err, {"\n'=1+1,"});
  check_mentions(read_text_file(folder.path() / "plot"), {"&lt;b&gt;&amp;.json"});
}

TEST_CASE("a path in a line to paste is quoted") {
  const ScratchFolder folder;
  const std::string path = folder.path() / "my $cluster.json";
  check_mentions(run_stepcast({"topology", "dgx-h100", "-o", path}).out, {"--cluster '" + path + "'"});
}

TEST_CASE("a cluster file may come through a pipe") {
  const Finished done = run_process(
      "bash", {"-c", R"(echo 'extends: dgx-a100' | "$0" collective - --gpus 8)", build_folder() / "stepcast"});
  CHECK(done.err.find("error") == std::string::npos);
  CHECK(done.status == 0);
}

}  // namespace
}  // namespace stepcast::testing
