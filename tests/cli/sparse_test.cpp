#include <doctest/doctest.h>

#include "tests/support/errors.hpp"
#include "tests/support/paths.hpp"
#include "tests/support/process.hpp"

namespace stepcast::testing {
namespace {

TEST_CASE("simulate reports a sparse job against the dense one") {
  const std::string job = source_folder() / "examples/sparse.yaml";
  const Value report = run_stepcast({"simulate", job, "--json"}).json();
  const double step = report.at("step_seconds").number();
  CHECK(report.at("sparse.dense_step_seconds").number() > 5 * step);
  CHECK(report.at("sparse.expected_bytes").number() < report.at("sparse.dense_bytes").number() / 100);
  CHECK(report.at("sparse.model_type_dense_bytes").number() == report.at("sparse.dense_bytes").number() / 2);
  CHECK(report.at("sparse.groups.0.phases.select").number() > 0);
  CHECK(report.at("sparse.groups.0.phases.select").number() < step);

  const Finished text = run_stepcast(
      {"simulate", job, "--gpus", "128", "--set", "optimizer.scheme=topkAopt", "--set", "optimizer.density=0.01"});
  check_mentions(text.out, {"Reduction by topkAopt", "With a dense all-reduce in bf16", "gather"});
  check_mentions(text.err, {"convergence is not predicted", "many times more", "dense all-reduce in fp32"});
}

}  // namespace
}  // namespace stepcast::testing
