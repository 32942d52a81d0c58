#include <doctest/doctest.h>

#include <algorithm>
#include <atomic>
#include <map>

#include "sim/base/document.hpp"
#include "sim/base/errors.hpp"
#include "sim/engine/simulator.hpp"
#include "sim/plan/memory.hpp"
#include "sim/plan/planner.hpp"
#include "tests/support/jobs.hpp"
#include "tests/support/random_jobs.hpp"
#include "tuner/evaluator.hpp"
#include "tuner/setup.hpp"
#include "tuner/tuner.hpp"

namespace stepcast::testing {
namespace {

Job lamb_job(const std::string& more = "") {
  return job_from(R"(
model: {layers: 8, hidden: 1024, heads: 16, vocab: 30528, seq: 128, causal: false}
cluster: {topology: dgx-a100, gpus: 64}
batch: {micro: 8}
training: {precision: fp16, cuda_graphs: true}
optimizer: {kind: lamb, max_grad_norm: 1)" +
                  more + "}");
}

Tuning tune(const Job& job, const TuneOptions& options = {}) {
  return Tuner(job, Cluster(job.cluster), options).tune();
}

bool searches(const Space& space, std::string_view key) {
  return std::ranges::find(space.axes(), key, &Axis::key) != space.axes().end();
}

TEST_CASE("the search ends within 0.5% of the exhaustive one, whose winner no bound lies above") {
  std::mt19937 random(5);
  for (int done = 0, descents = 0; done < 12 || descents < 3;) {
    const Job job = random_timed_job(random);
    const Cluster cluster(job.cluster);
    Tuner search(job, cluster);
    const Outlook outlook = search.outlook();
    const bool descends = search.space().size() > 3000;
    if (!outlook.fits || job.parallel.pp > 1 || search.space().size() > (descents < 3 ? 15'000 : 3000)) continue;
    INFO(to_json(to_value(job)));
    const Tuning found = search.tune();
    const double fastest = tune(job, {.exhaustive = true}).best.step_seconds;
    CHECK(found.best.step_seconds <= 1.005 * fastest);
    CHECK(outlook.floor_seconds <= fastest);
    CHECK(found.best.step_seconds == predict_step(found.best.job, cluster).seconds);
    CHECK(found.best.step_seconds <= found.recommended.step_seconds);
    CHECK(found.recommended.step_seconds <= found.baseline.step_seconds);
    ++done;
    descents += descends ? 1 : 0;
  }
}

TEST_CASE("the result does not depend on the thread count") {
  const Tuning one = tune(lamb_job(), {.threads = 1});
  const Tuning five = tune(lamb_job(), {.threads = 5});
  CHECK(one.simulated == five.simulated);
  CHECK(one.spared_by_bounds == five.spared_by_bounds);
  CHECK(one.spared_by_bounds > 0);
  CHECK(to_value(one.best.job) == to_value(five.best.job));
  CHECK(to_value(one.recommended.job) == to_value(five.recommended.job));
}

TEST_CASE("a shortened step predicts the whole one, and its memory") {
  std::mt19937 random(6);
  for (int done = 0; done < 25;) {
    Job job = random_timed_job(random);
    job.batch.global = std::int64_t{8} * job.parallel.pp * job.data_parallel_size();
    const Cluster cluster(job.cluster);
    Setup setup(job, cluster, {}, true);
    if (!setup.is_shortened()) continue;
    INFO(to_json(to_value(job)));
    const Evaluation estimate = setup.evaluate(job, [](std::int64_t) { return no_limit; });
    CHECK(estimate.seconds == doctest::Approx(predict_step(job, cluster).seconds).epsilon(0.02).scale(0));
    CHECK(estimate.peak_bytes == peak_memory(make_plan(job, cluster.gpus_per_node()), cluster).peak_bytes);
    ++done;
  }
}

TEST_CASE("a stopped search gives the best so far") {
  for (const std::int64_t allowed : {0, 1, 30, 300}) {
    const Tuning tuning =
        tune(lamb_job(), {.threads = 1, .proceed = [=](std::int64_t done) { return done < allowed; }});
    CHECK(tuning.stopped_early);
    CHECK(tuning.simulated < allowed + 20);
    CHECK(tuning.recommended.step_seconds <= tuning.baseline.step_seconds);
  }
}

TEST_CASE("the recommendation moves into no upstream defect, and says why the best was passed over") {
  const Job job = lamb_job(", clip_after_ar: false, fused_norm: true, dwu_num_blocks: 1, dwu_num_chunks: 1");
  const Tuning tuning = tune(job, {.space = {.frozen = {"optimizer.dwu_group_size"}}});
  const std::vector<UpstreamDefect> own = make_plan(job, 8).defects;
  for (const UpstreamDefect& defect : make_plan(tuning.recommended.job, 8).defects) {
    CHECK(std::ranges::count(own, defect.id, &UpstreamDefect::id) == 1);
  }
  CHECK(tuning.best.step_seconds < 0.98 * tuning.recommended.step_seconds);
  CHECK(tuning.why_not_best.find("Apex's LAMB") != std::string::npos);
}

TEST_CASE("a memory limit binds the best, and the recommendation keeps a margin") {
  const Tuning free = tune(lamb_job());
  const std::int64_t limit = std::min(free.baseline.peak_bytes, free.best.peak_bytes) - 1;
  const Tuning bound = tune(lamb_job(), {.memory_bytes = limit});
  CHECK_FALSE(bound.baseline.fits);
  CHECK(bound.best.peak_bytes <= limit);
  CHECK(static_cast<double>(bound.recommended.peak_bytes) <= 0.95 * static_cast<double>(limit));
  CHECK(bound.too_large > 0);
  for (std::size_t index = 1; index < free.front.size(); ++index) {
    CHECK(free.front[index].peak_bytes > free.front[index - 1].peak_bytes);
    CHECK(free.front[index].step_seconds < free.front[index - 1].step_seconds);
  }
}

TEST_CASE("each change says what it saves, and which values do as well") {
  const Job job = lamb_job(", overlap_reductions: false, dwu_group_size: 1");
  const Tuning tuning = tune(job);
  REQUIRE_FALSE(tuning.advice.empty());
  for (const Advice& advice : tuning.advice) {
    Job other = tuning.recommended.job;
    const auto seconds_with = [&](const Value& value) {
      set_option(other, advice.change.key, value);
      return predict_step(other, Cluster(job.cluster)).seconds;
    };
    CHECK(*advice.saved_seconds ==
          doctest::Approx(seconds_with(advice.change.from) - tuning.recommended.step_seconds).scale(0));
    CHECK(std::ranges::count(advice.near_values, advice.change.to) == 1);
    for (const Value& value : advice.near_values) CHECK(seconds_with(value) <= 1.01 * tuning.recommended.step_seconds);
  }
}

TEST_CASE("gradients of lower precision are searched only on request") {
  const Job job = testing::job_from(R"(
model: {layers: 2, hidden: 256, heads: 4, vocab: 1000, seq: 128}
cluster: {topology: dgx-a100, gpus: 16}
optimizer: {kind: adam})");
  const Cluster cluster(job.cluster);
  CHECK_FALSE(searches(Space(job, cluster, {}), "optimizer.grad_sync_dtype"));
  CHECK(searches(Space(job, cluster, {.arithmetic = true}), "optimizer.grad_sync_dtype"));
}

TEST_CASE("the space holds what was asked for, and only what is read") {
  const Job job = lamb_job();
  const Cluster cluster(job.cluster);
  const Space usual(job, cluster, {});
  for (const char* key : {"optimizer.e5m2_allgather", "optimizer.fused_norm", "parallel.tp", "batch.micro"}) {
    CHECK_FALSE(searches(usual, key));
  }
  CHECK(searches(Space(job, cluster, {.arithmetic = true}), "optimizer.e5m2_allgather"));
  CHECK(searches(Space(job, cluster, {.layout = true}), "parallel.tp"));
  CHECK_FALSE(searches(Space(job, cluster, {.layout = true, .keeps_shards = true}), "parallel.tp"));
  CHECK_FALSE(
      searches(Space(job, cluster, {.can_set = [](const std::string&) { return false; }}), "optimizer.full_ar"));

  const Space ranged(job, cluster, {.ranges = {parse_key_values("optimizer.dwu_num_blocks=7,2", {})}});
  CHECK(ranged.axes().front().values == std::vector<Value>{2, 4, 7});
  CHECK_THROWS_AS(Space(job, cluster, {.ranges = {parse_key_values("cluster.gpus=8", {})}}), InputError);
  CHECK_THROWS_AS(Space(job, cluster, {.ranges = {parse_key_values("optimizer.bucket_size=8", {})}}), InputError);
}

TEST_CASE("a new layout keeps the global batch, and makes a job fit that did not") {
  const Job job = job_from(R"(
model: {layers: 16, hidden: 6144, heads: 48, vocab: 32000, seq: 2048}
cluster: {topology: dgx-a100-40gb, gpus: 16}
batch: {micro: 4, global: 64}
optimizer: {kind: megatron, grad_reduce_in_fp32: true})");
  CHECK_THROWS_AS(tune(job), CheckFailure);
  const Tuning tuning = tune(job, {.space = {.layout = true}});
  const Job& advised = tuning.recommended.job;
  CHECK(tuning.recommended.fits);
  CHECK(advised.batch.global == 64);
  CHECK(advised.parallel.tp * advised.parallel.pp > 1);
  CHECK((advised.parallel.tp == 1 || advised.env.cuda_device_max_connections == 1));
  CHECK(tuning.recommended.step_seconds == predict_step(advised, Cluster(job.cluster)).seconds);
}

TEST_CASE("each layout is tried with its own bucket sizes") {
  const auto job_with = [](const std::string& tp) {
    return job_from(R"(
model: {layers: 2, hidden: 6144, heads: 48, vocab: 4096, seq: 128}
cluster: {topology: dgx-a100, gpus: 8}
batch: {global: 8}
optimizer: {kind: nemo-adam}
parallel: {tp: )" + tp +
                    "}");
  };
  const Job own = job_with("1");
  const Cluster cluster(own.cluster);
  const auto only_caps = [](const std::string& key) { return key == "optimizer.bucket_cap_mb"; };
  const auto caps_of = [&](const Job& job) { return Space(job, cluster, {.can_set = only_caps}).axes().at(0).values; };
  REQUIRE(caps_of(own) != caps_of(job_with("4")));

  Tuner tuner(own, cluster, {.space = {.ranges = {{"parallel.tp", {4}}}, .can_set = only_caps}, .exhaustive = true});
  tuner.tune();
  std::map<std::string, std::vector<Value>> tried;
  for (const Trial& trial : tuner.trials()) {
    Value values = Value::Object{{"parallel.tp", 1}, {"optimizer.bucket_cap_mb", 100}};
    for (const OptionChange& change : trial.changes) values[change.key] = change.to;
    tried[to_json(*values.find("parallel.tp"))].push_back(*values.find("optimizer.bucket_cap_mb"));
  }
  CHECK(tried.size() == 2);
  for (const auto& [tp, caps] : tried) CHECK(to_json(caps) == to_json(caps_of(job_with(tp))));
}

TEST_CASE("a default follows the key that is searched") {
  const Job job = job_from(R"(
model: {layers: 2, hidden: 256, heads: 4, vocab: 1000, seq: 128}
cluster: {topology: dgx-a100, gpus: 16}
optimizer: {kind: adam-2022})");
  const Space space(job, Cluster(job.cluster),
                    {.ranges = {{"optimizer.grad_sync_dtype", {"fp16"}}}, .can_set = [](auto&) { return false; }});
  const Point narrow = space.settled({0}).value();
  CHECK(get_option(space.job_at(narrow), "optimizer.param_sync_dtype") == Value("fp16"));
}

TEST_CASE("edits resolve as the edited draft does") {
  std::mt19937 random(9);
  for (int round = 0; round < 40; ++round) {
    // One random job's keys are laid over another's, so that kinds change and keys fall idle.
    JobDraft draft = draft_of_job(random_parallel_job(random), {}, {});
    const Resolver resolver(draft);
    const JobDraft other = draft_of_job(random_parallel_job(random), {}, {});
    Edits edits;
    for (const auto& [key, entry] : other.entries) {
      const bool unsets = !key.starts_with("model.") && !key.starts_with("cluster.") && random() % 4 == 0;
      draft.set(key, edits.emplace_back(key, unsets ? Value() : entry.setting.value).second, {});
    }
    Notes notes;
    CHECK(to_json(to_value(resolver.with(edits))) == to_json(to_value(Resolver(draft).unedited(notes))));
  }
}

TEST_CASE("values are lists and ranges") {
  const auto values = [](const std::string& text) { return parse_key_values("cluster.gpus=" + text, {}).values; };
  CHECK(values("8, 2,8") == std::vector<Value>{8, 2});
  CHECK(values("1..3,10..30+10,64..300*2") == std::vector<Value>{1, 2, 3, 10, 20, 30, 64, 128, 256});
  CHECK(parse_key_values("env.NCCL_MAX_NCHANNELS=4,unset", {}).values.back().is_null());
  for (const char* bad : {"", "4..2", "1..8*1", "0..8*2", "1..8+0", "1..999999", "1...4", "many", "-8", "true"}) {
    INFO(bad);
    CHECK_THROWS_AS(values(bad), InputError);
  }
  CHECK(runs_text({1, 3, 4, 5, 8, 9}, {1, 2, 3, 4, 5, 6, 8, 9}) == "1, 3 to 5, 8, 9");
}

TEST_CASE("parallel work is done once, and a failure reaches the caller") {
  std::atomic<std::size_t> sum = 0;
  parallel_for(100, 4, [&](std::size_t index, int) { sum += index; });
  CHECK(sum == 4950);
  CHECK_THROWS_AS(parallel_for(100, 4, [](std::size_t, int) { throw MachineError("full"); }), MachineError);
}

}  // namespace
}  // namespace stepcast::testing
