#include "viewer/session.hpp"

#include <doctest/doctest.h>

#include "sim/base/files.hpp"
#include "sim/engine/simulator.hpp"
#include "sim/job/options.hpp"
#include "sim/optimizers/lamb/lamb.hpp"
#include "tests/support/jobs.hpp"
#include "tests/support/paths.hpp"

namespace stepcast::viewer {
namespace {

constexpr std::string_view lamb_job = R"(
model: {layers: 4, hidden: 512, heads: 8, vocab: 8192, seq: 256}
cluster: {topology: dgx-a100, gpus: 16}
training: {precision: fp16}
optimizer: {kind: lamb})";

/// Takes each "path" for the text of a job file.
Opened open_texts(const std::vector<std::string>& texts, JobDraft draft) {
  draft.merge(testing::draft_from(texts.front()));
  return {simulate_document("job", draft)};
}

struct OpenSession {
  FileLedger ledger;
  Session session{{.open = open_texts, .ledger = ledger}};

  OpenSession() { open(lamb_job); }
  void open(std::string_view text) {
    session.open({std::string(text)});
    session.wait();
  }
  void edit(const std::string& key, const std::string& text) {
    session.edit(key, text);
    session.wait();
  }
  const Job& job() const { return session.current()->simulated->job; }
};

TEST_CASE_FIXTURE(OpenSession, "the last of quick edits is shown, with the simulator's own time") {
  for (const char* blocks : {"2", "8", "16"}) session.edit("optimizer.dwu_num_blocks", blocks);
  session.wait();
  Job expected = testing::job_from(lamb_job);
  set_option(expected, "optimizer.dwu_num_blocks", 16);
  CHECK(session.current()->step_seconds == predict_step(expected, Cluster(expected.cluster)).seconds);
  CHECK(session.current()->step_seconds != session.baseline()->step_seconds);
  session.revert("optimizer.dwu_num_blocks");
  session.wait();
  CHECK(session.current() == session.baseline());
}

TEST_CASE_FIXTURE(OpenSession, "a job is saved again and again, but not over a file that was read") {
  const testing::ScratchFolder folder;
  const std::string text = R"({"extends": "dgx-h100"})";
  const std::string opened = folder.write("opened.json", text);
  const std::string cluster = folder.write("cluster.json", text);
  ledger.add_input(opened);
  edit("cluster.topology", cluster);
  for (const std::string& path : {opened, cluster}) {
    session.save_job(path);
    CHECK(session.problem());
    CHECK(read_text_file(path) == text);
    session.dismiss_problem();
  }
  for (int round = 0; round < 2; ++round) session.save_job(folder.path() / "new.json");
  CHECK(!session.problem());
  CHECK(std::filesystem::exists(folder.path() / "new.json"));
}

TEST_CASE_FIXTURE(OpenSession, "an invalid value says why at its key, and the picture stays") {
  const SharedDocument before = session.current();
  for (const char* value : {"0", "many", "[1,"}) {
    edit("optimizer.dwu_num_blocks", value);
    REQUIRE(session.problem());
    CHECK(session.problem()->key == "optimizer.dwu_num_blocks");
    CHECK(session.current() == before);
  }
  edit("optimizer.dwu_num_blocks", "2");
  CHECK(!session.problem());
}

TEST_CASE_FIXTURE(OpenSession, "a bad file keeps what is open") {
  edit("cluster.gpus", "32");
  open("model: {layers: -1}");
  CHECK(session.problem());
  CHECK(job().cluster.gpus == 32);
  CHECK(session.edits().size() == 1);
}

TEST_CASE_FIXTURE(OpenSession, "a model alone opens on the cluster in use") {
  open("model: {layers: 2, hidden: 256, heads: 4, vocab: 1024, seq: 64}");
  CHECK(job().model.layers == 2);
  CHECK(job().cluster.topology == "dgx-a100");
}

TEST_CASE_FIXTURE(OpenSession, "edits can become the baseline") {
  edit("optimizer.full_ar", "true");
  CHECK(change_in_users_terms(*session.baseline(), *session.current()).find("full_ar=True") != std::string::npos);
  session.keep_as_baseline();
  edit("optimizer.dwu_num_chunks", "1");
  CHECK(job().optimizer.as<LambOptions>().full_ar);
}

TEST_CASE_FIXTURE(OpenSession, "on every preset the map marks the link that the price names") {
  for (const std::string& preset : preset_names()) {
    CAPTURE(preset);
    session.set_edits({{"cluster.topology", preset}, {"model.hidden", "4096"}});
    session.wait();
    REQUIRE(!session.problem());
    const ClusterMap& map = session.current()->simulated->map;
    CHECK(!map.traffic.empty());
    for (const ClusterMap::Traffic& traffic : map.traffic) {
      if (traffic.limiting_link >= 0)
        CHECK(traffic.limit.find(map.links.at(traffic.limiting_link).name) != std::string::npos);
    }
    for (const ClusterMap::Device& device : map.devices)
      CHECK((device.x > 0 && device.x < 1 && device.y >= 0 && device.y <= 1));
  }
}

}  // namespace
}  // namespace stepcast::viewer
