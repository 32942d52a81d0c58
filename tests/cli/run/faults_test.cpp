#ifdef STEPCAST_HAS_MPI

#include <doctest/doctest.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <future>

#include "sim/base/document.hpp"
#include "sim/base/text.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/paths.hpp"
#include "tests/support/process.hpp"

namespace stepcast {
namespace {

using namespace testing;
namespace fs = std::filesystem;

std::string content_of(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string content;
  std::getline(file, content, '\xff');
  return content;
}

/// A run of three ranks that goes on until something ends it.
class EndlessRun {
 public:
  explicit EndlessRun(const char* timeout_seconds, const std::vector<std::string>& flags = {})
      : job_(scratch_.write("job.yaml", "{model: {tensors: [{name: w, elements: 200000}]}, optimizer: {kind: lamb}}")),
        finished_(std::async(std::launch::async, [this, timeout_seconds, flags] {
          std::vector<std::string> words{"run", job_,      "--backend", "cpu",       "--ranks",
                                         "3",   "--steps", "20000",     "--timeout", timeout_seconds};
          words.insert(words.end(), flags.begin(), flags.end());
          return run_stepcast(words);
        })) {
    while (!is_stepping(rank(1)) && finished_.wait_for(std::chrono::milliseconds(20)) == std::future_status::timeout)
      continue;
    REQUIRE(rank(1) > 0);
  }

  /// Those that name this run's own job file: the launcher, mpiexec and the ranks.
  std::vector<pid_t> processes() const {
    std::vector<pid_t> found;
    for (const fs::directory_entry& entry : fs::directory_iterator("/proc")) {
      const auto id = parse_integer(entry.path().filename().string());
      if (id && content_of(entry.path() / "cmdline").find(job_) != std::string::npos)
        found.push_back(static_cast<pid_t>(*id));
    }
    return found;
  }

  const std::string& job() const { return job_; }
  pid_t rank(int number) const { return process_with("environ", fmt::format("_RANK={}{}", number, '\0')); }
  pid_t launcher() const { return process_with("cmdline", "--ranks"); }

  Finished end_with(pid_t target, int signal) {
    REQUIRE(target > 0);
    ::kill(target, signal);
    Finished finished = finished_.get();
    for (int turn = 0; turn < 500 && !processes().empty(); ++turn) ::usleep(10'000);
    CHECK(processes().empty());
    return finished;
  }

 private:
  pid_t process_with(const char* file, const std::string& text) const {
    for (const pid_t id : processes()) {
      if (content_of(fmt::format("/proc/{}/{}", id, file)).find(text) != std::string::npos) return id;
    }
    return 0;
  }

  /// It has used more processor time than starting takes.
  static bool is_stepping(pid_t id) {
    constexpr std::size_t user_time_field = 13;
    const std::string line = content_of(fmt::format("/proc/{}/stat", id));
    const std::vector<std::string_view> fields = split(line, ' ');
    return fields.size() > user_time_field && parse_integer(fields[user_time_field]) > ::sysconf(_SC_CLK_TCK) / 5;
  }

  ScratchFolder scratch_;
  std::string job_;
  std::future<Finished> finished_;
};

void check_names_collective(const std::string& errors, int rank) {
  const std::vector<std::string_view> lines = split(errors, '\n');
  const auto line = std::ranges::find_if(
      lines, [&](std::string_view each) { return each.starts_with(fmt::format("error: rank {} ", rank)); });
  REQUIRE_MESSAGE(line != lines.end(), errors);
  check_mentions(std::string(*line), {"last collective: ", "communicator"});
}

TEST_CASE("a rank killed in mid-step ends the others with exit 3, and each names its last collective") {
  EndlessRun run("60");
  const Finished finished = run.end_with(run.rank(1), SIGKILL);
  CHECK(finished.status == 3);
  check_mentions(finished.err, {"signal 9"});
  for (const int rank : {0, 1, 2}) check_names_collective(finished.err, rank);
}

TEST_CASE("a stalled rank ends all at the timeout with exit 3, and each names its last collective") {
  EndlessRun run("3");
  const Finished finished = run.end_with(run.rank(1), SIGSTOP);
  CHECK(finished.status == 3);
  check_mentions(finished.err, {"waited 3 s"});
  for (const int rank : {0, 1, 2}) check_names_collective(finished.err, rank);
}

TEST_CASE("neither Ctrl-C nor a killed launcher leaves a process behind") {
  for (const int signal : {SIGINT, SIGKILL}) {
    EndlessRun run("60");
    CHECK(run.end_with(run.launcher(), signal).status == 128 + signal);
  }
}

TEST_CASE("SIGTERM to the launcher, to one rank or to every process saves the last whole step") {
  for (const std::string_view target : {"launcher", "rank", "all"}) {
    INFO(std::string(target));
    const ScratchFolder scratch;
    const std::string saved = scratch.path() / "saved";
    EndlessRun run("60", {"--save", saved, "--json"});
    const pid_t last = target == "rank" ? run.rank(1) : run.launcher();
    for (const pid_t id : run.processes()) {
      if (target == "all" && id != last) ::kill(id, SIGTERM);
    }
    const Finished finished = run.end_with(last, SIGTERM);
    CHECK(finished.status == 128 + SIGTERM);
    check_mentions(finished.err, {"told to end after", "--resume"});
    const double steps = parse_json(finished.out, "the report").at("steps").number();
    CHECK(steps < 20000);
    const Finished resumed =
        run_stepcast({"run", run.job(), "--backend", "cpu", "--steps", "1", "--resume", saved, "--json"});
    CHECK(resumed.json().at("first_step").number() == steps);
  }
}

TEST_CASE("Ctrl-C also ends a run that would save, at once") {
  const ScratchFolder scratch;
  EndlessRun run("60", {"--save", scratch.path() / "saved"});
  CHECK(run.end_with(run.launcher(), SIGINT).status == 128 + SIGINT);
  CHECK(fs::is_empty(scratch.path()));
}

}  // namespace
}  // namespace stepcast

#endif
