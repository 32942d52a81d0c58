#include "executor/state/checkpoint.hpp"

#include <doctest/doctest.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <iterator>

#include "executor/run/run.hpp"
#include "sim/base/document.hpp"
#include "sim/base/tree_builder.hpp"
#include "sim/base/units.hpp"
#include "sim/job/options.hpp"
#include "tests/executor/support/comparison.hpp"
#include "tests/executor/support/ranks.hpp"
#include "tests/executor/support/trials.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/paths.hpp"

namespace stepcast::executor {
namespace {

using namespace testing;
namespace fs = std::filesystem;

std::string bytes_in(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

std::string error_of(const LocalJob& local, const RunOptions& options) {
  try {
    run_on_cpu(local, options);
  } catch (const std::exception& error) {
    return error.what();
  }
  return {};
}

/// While it lives, no file of this process can grow beyond `bytes`.
class FileSizeLimit {
 public:
  FileSizeLimit(rlim_t bytes, void (*on_excess)(int)) : handler_(std::signal(SIGXFSZ, on_excess)) {
    ::getrlimit(RLIMIT_FSIZE, &usual_);
    const rlimit lower{bytes, usual_.rlim_max};
    ::setrlimit(RLIMIT_FSIZE, &lower);
  }
  FileSizeLimit(const FileSizeLimit&) = delete;
  FileSizeLimit& operator=(const FileSizeLimit&) = delete;
  ~FileSizeLimit() {
    ::setrlimit(RLIMIT_FSIZE, &usual_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  void (*handler_)(int);
  rlimit usual_{};
};

TEST_CASE("a resumed run equals an unbroken one bit for bit") {
  const ScratchFolder scratch;
  const fs::path& folder = scratch.path();
  for (unsigned seed = 0; seed < 40; ++seed) {
    const LocalJob local = random_executed_job(seed, seed % 8 == 0 ? 4 : 1 + static_cast<int>(seed % 3), seed % 8 == 0);
    INFO("seed ", seed, ": ", to_json(to_value(local.job)));
    const int window = seed % 2 == 0 ? 2 : 0;
    run_on_cpu(local, {.steps = 6, .loss_scale_window = window, .save = folder / "unbroken"});
    run_on_cpu(local, {.steps = 3, .loss_scale_window = window, .save = folder / "broken"});
    const RunReport report = run_on_cpu(
        local, {.steps = 3, .loss_scale_window = window, .resume = folder / "broken", .save = folder / "broken"});
    CHECK(report.first_step == 3);
    CHECK(same_bytes(folder / "unbroken", folder / "broken"));
  }
}

TEST_CASE("a checkpoint of 2 ranks passes unchanged through 4 and 3 ranks and other optimizers' layouts") {
  const ScratchFolder scratch;
  const fs::path first = scratch.path() / "first";
  const fs::path again = scratch.path() / "again";
  run_on_cpu(planned(small_job("kind: megatron, bucket_size: 400, overlap_grad_reduce: true"), 2),
             {.steps = 2, .save = first});
  for (const int ranks : {4, 3}) {
    for (const char* optimizer : {"kind: megatron", "kind: lamb, dwu_num_blocks: 3", "kind: fsdp",
                                  "kind: adam, bucket_cap_mb: 0.001, param_sync_dtype: bf16, store_params: false, "
                                  "store_param_remainders: true"}) {
      run_on_cpu(planned(small_job(optimizer), ranks), {.steps = 0, .resume = first, .save = again});
      CHECK(same_bytes(first, again));
    }
  }
}

TEST_CASE("a checkpoint holds whole tensors, whatever the tensor, pipeline and expert ranks") {
  const ScratchFolder scratch;
  const auto job = [](const std::string& parallel) {
    return "{model: {layers: 2, hidden: 8, heads: 2, vocab: 20, seq: 8, experts: 4}, optimizer: {kind: megatron}, "
           "parallel: {" +
           parallel + "}}";
  };
  const auto tensors_in = [&](const char* name) {
    TensorFile file(scratch.path() / name);
    std::map<std::string, std::vector<float>> tensors;
    for (const auto& [key, entry] : file.entries())
      file.read(key, 0, tensors[key] = std::vector<float>(entry.elements));
    return tensors;
  };
  run_on_cpu(planned(job("tp: 2, pp: 2, ep: 2, sequence_parallel: true"), 8),
             {.steps = 2, .save = scratch.path() / "split"});
  run_on_cpu(planned(job(""), 1), {.steps = 0, .resume = scratch.path() / "split", .save = scratch.path() / "whole"});
  CHECK(tensors_in("split") == tensors_in("whole"));
  CHECK(tensors_in("split").at("param/layers.1.experts.3.fc1.weight").size() == 8 * 32);
}

TEST_CASE("a truncated, damaged, newer or mismatched checkpoint is refused with the reason, on every rank") {
  const ScratchFolder scratch;
  const std::string job = small_job("kind: lamb");
  const LocalJob local = planned(job, 3);
  run_on_cpu(local, {.steps = 1, .save = scratch.path() / "good"});
  const std::string good = bytes_in(scratch.path() / "good");
  const auto replaced = [](std::string text, std::string_view from, std::string_view to) {
    return text.replace(text.find(from), from.size(), to);
  };
  const auto refusal = [&](const std::string& content, const LocalJob& reader) {
    return error_of(reader, {.resume = scratch.write("bad", content)});
  };
  check_mentions(refusal(good.substr(0, good.size() - 1), local), {"[rank 2]", "bad: is truncated"});
  check_mentions(refusal(good.substr(0, 100), local), {"is truncated"});
  check_mentions(refusal("", local), {"is no safetensors file"});
  for (const std::size_t place : {good.size() / 4, good.size() / 2, good.size() - 1}) {
    std::string flipped = good;
    flipped[place] ^= 1;
    check_mentions(refusal(flipped, local), {"[rank 2]", "is damaged", "checksum"});
  }
  check_mentions(refusal(replaced(good, R"("steps":"1")", R"("steps":"7")"), local), {"is damaged"});
  check_mentions(refusal(replaced(good, R"(version":"1")", R"(version":"2")"), local), {"version 2"});
  check_mentions(refusal(replaced(good, "[2500]", "[2501]"), local), {"param/c", "damaged"});
  check_mentions(refusal(good, planned(replaced(job, "2500", "2400"), 3)), {"param/c", "2,500", "2,400"});
  check_mentions(refusal(good, planned(replaced(job, "name: e,", "name: f,"), 3)), {"has no tensor \"param/f\""});
  check_mentions(refusal(good, planned(replaced(job, "{name: a, elements: 300}, ", ""), 3)),
                 {"param/a", "the model lacks"});
  check_mentions(refusal(tensor_file_header({}), local), {"is no checkpoint", "--weights"});
  CHECK(refusal(replaced(good, "crc32", "crc33"), local) == "");
}

TEST_CASE("every header that is written opens again, also for three fields of the most tensors that a job may list") {
  std::vector<NamedSize> tensors(3 * max_listed_tensors);
  for (std::size_t index = 0; index < tensors.size(); ++index) tensors[index].name = std::to_string(index);
  const ScratchFolder scratch;
  CHECK(TensorFile(scratch.write("many", tensor_file_header(tensors))).entries().size() == tensors.size());

  tensors = {{std::string(80 * mebibyte, 'a'), 0}};
  CHECK(TensorFile(scratch.write("long", tensor_file_header(tensors))).entries().size() == 1);
  tensors.push_back({std::string(20 * mebibyte, 'b'), 0});
  check_mentions(input_error_of([&] { tensor_file_header(tensors); }), {"2 tensors", "allows 100,000,000"});
}

TEST_CASE("a full disk, or a kill in mid-save, leaves the earlier checkpoint whole") {
  const ScratchFolder scratch;
  const fs::path path = scratch.path() / "saved";
  const std::string job = small_job("kind: lamb");
  run_on_cpu(planned(job, 2), {.steps = 1, .save = path});
  const std::string earlier = bytes_in(path);
  const RunOptions options{.steps = 1, .resume = path, .save = path};
  std::string error;
  {
    const FileSizeLimit limit(earlier.size() / 2, SIG_IGN);
    error = error_of(planned(job, 2), options);
  }
  check_mentions(error, {"[rank 0]", "[rank 1]", "writing failed"});
  CHECK(std::distance(fs::directory_iterator(scratch.path()), {}) == 1);

  const pid_t child = ::fork();
  if (child == 0) {
    const FileSizeLimit limit(earlier.size() / 2, [](int) { std::raise(SIGKILL); });
    error_of(planned(job, 2), options);
    ::_exit(0);
  }
  int status = 0;
  ::waitpid(child, &status, 0);
  CHECK(WTERMSIG(status) == SIGKILL);
  CHECK(bytes_in(path) == earlier);
}

}  // namespace
}  // namespace stepcast::executor
