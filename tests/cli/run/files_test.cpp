#include <doctest/doctest.h>

#include "tests/support/errors.hpp"
#include "tests/support/workplace.hpp"

namespace stepcast::testing {
namespace {

constexpr const char* job =
    "model: {layers: 1, hidden: 32, heads: 4, vocab: 100, seq: 16}\n"
    "cluster: {topology: mine.json, gpus: 1}\n";

struct Project : Workplace {
  Project() {
    write("mine.json", R"({"extends": "dgx-a100"})");
    write("job.yaml", job);
  }
};

TEST_CASE_FIXTURE(Project, "no command that executes a job replaces its cluster file") {
  for (const std::string command :
       {"run --save", "run --trace", "validate --save", "validate --trace", "calibrate -o", "tune --measure 1 -o"}) {
    INFO(command);
    check_mentions(refusal("stepcast " + command + " mine.json job.yaml --backend cpu"),
                   {"mine.json is also an input"});
  }
}

TEST_CASE_FIXTURE(Project, "validate's default timelines replace neither the job nor another file of the user's") {
  for (const std::string name : {"validate.json", "validate.predicted.json"}) {
    write(name, job);
    check_mentions(refusal("stepcast validate --backend cpu " + name), {name, "would be lost", "--trace"});
    check_mentions(refusal("stepcast validate --backend cpu job.yaml"), {name, "would be lost", "--trace"});
    REQUIRE(shell("stepcast simulate job.yaml --trace " + name).status == 0);
  }
  // Earlier timelines pass, so the next fault is found.
  check_mentions(refusal("stepcast validate --backend cpu missing.yaml"), {"missing.yaml"});
}

TEST_CASE_FIXTURE(Project, "a checkpoint may replace only the one that it continues") {
  const std::string run = "stepcast run job.yaml --backend cpu --steps 1 ";
  REQUIRE(shell(run + "--save state && ln -s state link").status == 0);
  CHECK(shell(run + "--resume link --save state").status == 0);
  check_mentions(refusal(run + "--resume state --save state --gradients link"), {"is also --gradients"});
  check_mentions(refusal(run + "--save new --trace ./new"), {"is also --save"});
}

}  // namespace
}  // namespace stepcast::testing
