#include "viewer/exploration.hpp"

#include <doctest/doctest.h>

#include "tests/support/jobs.hpp"

namespace stepcast::viewer {
namespace {

struct EditedSession {
  Session session{{}};

  EditedSession() {
    show_job();
    open({{"cluster.gpus", "32"}});
  }
  void show_job() {
    session.show({simulate_document("job", testing::draft_from(R"(
      model: {layers: 4, hidden: 1024, heads: 8, vocab: 8192, seq: 256}
      cluster: {topology: dgx-a100, gpus: 16}
      optimizer: {kind: ddp, bucket_cap_mb: 1})"))});
  }
  double open(Session::Edits edits) {
    session.set_edits(std::move(edits));
    session.wait();
    REQUIRE(!session.problem());
    return session.current()->step_seconds;
  }
};

TEST_CASE_FIXTURE(EditedSession, "an opened candidate takes the time that the tuner gave it, on top of earlier edits") {
  Search search([] {});
  search.start(session, false);
  search.wait();
  REQUIRE(search.result());
  const Search::Result& result = *search.result();
  CHECK(result.tuning.best.step_seconds < session.current()->step_seconds);
  CHECK(open(result.edits_for(result.tuning.best.job)) == result.tuning.best.step_seconds);
  CHECK(open(result.edits_for(result.trials.back().changes)) == result.trials.back().step_seconds);
  CHECK(session.current()->simulated->job.cluster.gpus == 32);

  show_job();
  search.update(session);
  CHECK(!search.result());
}

TEST_CASE_FIXTURE(EditedSession, "an opened candidate of another layout keeps the batch that the search held") {
  const Simulated& own = *session.current()->simulated;
  const Search::Result result{
      .tuning = {.baseline = {own.job}}, .start = session.edits(), .resolver = Resolver(own.draft)};
  open(result.edits_for(std::vector<OptionChange>{{"parallel.tp", 1, 2}}));
  CHECK(session.current()->simulated->job.parallel.tp == 2);
  CHECK(session.current()->simulated->job.batch.global == 32);
}

TEST_CASE_FIXTURE(EditedSession, "a cancelled search ends with what it has") {
  Search* running = nullptr;
  Search search([&] { running->cancel(); });
  running = &search;
  search.start(session, false);
  search.wait();
  REQUIRE(search.result());
  CHECK(search.result()->tuning.stopped_early);
}

TEST_CASE_FIXTURE(EditedSession, "a heat map stays while its own cells are opened, and follows other changes") {
  HeatMap map([] {});
  map.update(session);
  map.wait();
  REQUIRE(map.sweep());
  const SweepRow& cell = map.sweep()->rows.back();
  CHECK(open(map.edits_for(session, cell)) == cell.step.seconds);
  map.update(session);
  CHECK(map.sweep());
  open({{"cluster.gpus", "64"}});
  map.update(session);
  CHECK(!map.sweep());
}

}  // namespace
}  // namespace stepcast::viewer
