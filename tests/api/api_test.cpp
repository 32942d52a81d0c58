#include <doctest/doctest.h>

#include <stepcast/api.hpp>
#include <thread>

#include "sim/base/document.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/paths.hpp"
#include "tests/support/process.hpp"

namespace stepcast::testing {
namespace {

Request tiny_job() { return {.files = {source_folder() / "examples/tiny.yaml"}}; }

Error error_of(const std::string& command, const Request& request) {
  try {
    call(command, request);
  } catch (const Error& error) {
    return error;
  }
  throw std::logic_error("no error");
}

TEST_CASE("a prediction is the command's") {
  Request request = tiny_job();
  request.cluster = "dgx-h100";
  request.gpus = 16;
  request.settings = {"batch.micro=2"};
  request.flags = {"--tokens", "1e9"};
  const Prediction prediction = simulate(request);
  const Value printed = run_stepcast({"simulate", request.files[0], "--cluster", "dgx-h100", "--gpus", "16", "--set",
                                      "batch.micro=2", "--tokens", "1e9", "--json"})
                            .json();
  CHECK(prediction.report.json == to_json(printed));
  CHECK(prediction.step_seconds == printed.at("step_seconds").number());
  CHECK(Value(prediction.peak_bytes) == printed.at("memory.peak_bytes"));
  CHECK(prediction.fits);
  CHECK(prediction.report.number("gpu_hours") == printed.at("gpu_hours").number());
  CHECK_THROWS_AS(prediction.report.number("memory"), std::out_of_range);
  CHECK_THROWS_AS(prediction.report.text("nothing"), std::out_of_range);
}

TEST_CASE("the recommended job, given as text, takes the recommended time") {
  const Recommendation best = tune(tiny_job());
  CHECK(best.baseline_step_seconds == simulate(tiny_job()).step_seconds);
  CHECK(best.step_seconds < best.baseline_step_seconds);
  CHECK(simulate({.files = {"best"}, .texts = {{"best", best.job}}}).step_seconds == best.step_seconds);
}

TEST_CASE("an error has the command's message and status, and what was found") {
  const Error missing = error_of("simulate", {.files = {"missing.json"}});
  CHECK(missing.kind() == Error::Kind::bad_input);
  CHECK(run_stepcast({"simulate", "missing.json"}).err == "error: " + std::string(missing.what()) + "\n");

  Request request = tiny_job();
  request.flags = {"--max-memory", "1MB"};
  const Error too_large = error_of("tune", request);
  CHECK(too_large.kind() == Error::Kind::check_failed);
  CHECK(too_large.report().number("shortfall.limit_bytes") == 1e6);

  request.flags = {"--measure", "2"};
  for (const char* command : {"tune", "run"}) check_mentions(error_of(command, request).what(), {"process of its own"});
  check_mentions(error_of("guess", {}).what(), {"unknown command guess"});
}

TEST_CASE("progress comes on the caller's thread, and what it throws reaches the caller") {
  Request request = tiny_job();
  request.flags = {"--threads", "3"};
  request.on_progress = [caller = std::this_thread::get_id()](const std::string&, std::int64_t, std::int64_t) {
    if (std::this_thread::get_id() == caller) throw std::domain_error("enough");
  };
  CHECK_THROWS_AS(tune(request), std::domain_error);
}

}  // namespace
}  // namespace stepcast::testing
