#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "sim/base/document.hpp"
#include "sim/base/files.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/paths.hpp"
#include "tests/support/process.hpp"

namespace stepcast::testing {
namespace {

constexpr std::string_view lamb_job = R"(
model: {layers: 24, hidden: 1024, heads: 16, vocab: 30528, seq: 512, causal: false}
cluster: {topology: dgx-a100, gpus: 512}
batch: {micro: 32}
training: {precision: fp16}
optimizer: {kind: lamb, max_grad_norm: 1})";

constexpr std::string_view poorly_tuned_job = R"(
model: {layers: 4, hidden: 4096, heads: 32, vocab: 30528, seq: 512}
cluster: {topology: dgx-a100, gpus: 16}
training: {precision: fp16}
optimizer: {kind: lamb, max_grad_norm: 1, dwu_group_size: 1})";

bool lacks_x_tools() {
  return std::ranges::any_of(std::array{"/usr/bin/xvfb-run", "/usr/bin/xdotool", "/usr/bin/xclip"},
                             [](const char* tool) { return !std::filesystem::exists(tool); });
}

std::string stepcast_path() { return (build_folder() / "stepcast").string(); }

Finished run_on_display(std::vector<std::string> command) {
  command.insert(command.begin(), {"--auto-servernum", "--server-args=-screen 0 1600x1000x24 -dpi 96"});
  return run_process("/usr/bin/xvfb-run", command);
}

/// What the viewer showed last, after one of the scenes of drive.sh.
Value drive(const std::string& job, const std::string& scene) {
  return run_on_display({source_folder() / "tests/viewer/ui/drive.sh", stepcast_path(), job, scene}).json();
}

TEST_CASE("a user changes a setting, zooms and selects, and sees the time that simulate prints" *
          doctest::skip(lacks_x_tools())) {
  const ScratchFolder folder;
  const std::string job = folder.write("job.yaml", lamb_job).string();
  const Value shown = drive(job, "edit_and_zoom");
  const Value printed = run_stepcast({"simulate", job, "--set", "optimizer.dwu_num_blocks=2", "--json"}).json();
  CHECK(shown.at("step_seconds").number() == printed.at("step_seconds").number());
  CHECK(shown.at("shown_seconds.0").number() > 0);
  CHECK(shown.at("shown_seconds.1").number() < 0.2 * shown.at("step_seconds").number());
  CHECK(!shown.at("selected").is_null());
}

TEST_CASE("a user drags a setting, copies it, tunes, saves the recommendation and searches" *
          doctest::skip(lacks_x_tools())) {
  const ScratchFolder folder;
  const std::string job = folder.write("job.yaml", poorly_tuned_job).string();
  const Value shown = drive(job, "tune_and_save");
  check_mentions(read_text_file(folder.path() / "copied.txt"), {"DistributedFusedLAMB", "dwu_num_blocks=8"});
  const Value tuned = run_stepcast({"tune", job, "--set", "optimizer.dwu_num_blocks=8", "--json"}).json();
  const Value saved = run_stepcast({"simulate", folder.path() / "new job.json", "--json"}).json();
  CHECK(shown.at("step_seconds").number() == tuned.at("recommended.step_seconds").number());
  CHECK(shown.at("step_seconds").number() == saved.at("step_seconds").number());
  check_mentions(to_json(shown.at("selected")), {"gradients"});
}

TEST_CASE("each tab saves a picture" * doctest::skip(lacks_x_tools())) {
  const ScratchFolder folder;
  const std::string job = folder.write("job.yaml", lamb_job).string();
  for (const std::string tab : {"timeline", "compare", "tune", "layout", "cluster"}) {
    const auto picture = folder.path() / (tab + ".png");
    const Finished finished = run_on_display({stepcast_path(), "view", job, "--set", "optimizer.dwu_num_blocks=1",
                                              "--compare", job, "--tab", tab, "--screenshot", picture.string()});
    REQUIRE_MESSAGE(finished.status == 0, finished.err);
    // A blank window compresses to far less.
    CHECK(std::filesystem::file_size(picture) > 80'000);
  }
}

TEST_CASE("a trace opens by itself, with its own step time" * doctest::skip(lacks_x_tools())) {
  const ScratchFolder folder;
  const std::string trace = (folder.path() / "step.json").string();
  const Value printed =
      run_stepcast({"simulate", folder.write("job.yaml", lamb_job).string(), "--trace", trace, "--json"}).json();
  const Value shown =
      run_on_display({stepcast_path(), "view", trace, "--json", "--screenshot", (folder.path() / "step.png").string()})
          .json();
  CHECK(shown.at("step_seconds").number() / printed.at("step_seconds").number() == doctest::Approx(1).epsilon(0.01));
}

TEST_CASE("without a display it points to the web page") {
  const ScratchFolder folder;
  const Finished finished =
      run_process("/usr/bin/env", {"-u", "DISPLAY", "-u", "WAYLAND_DISPLAY", "-u", "XDG_RUNTIME_DIR", stepcast_path(),
                                   "view", folder.write("job.yaml", lamb_job).string()});
  CHECK(finished.status == 3);
  CHECK(finished.err.find("--html") != std::string::npos);
}

}  // namespace
}  // namespace stepcast::testing
