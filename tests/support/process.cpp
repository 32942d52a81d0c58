#include "tests/support/process.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>

#include "sim/base/document.hpp"
#include "sim/base/errors.hpp"
#include "sim/base/files.hpp"
#include "tests/support/paths.hpp"

namespace stepcast::testing {

Value Finished::json() const {
  if (status != 0) throw std::runtime_error("exit status " + std::to_string(status) + ": " + err);
  return parse_json(out, "standard output");
}

Finished run_process(const std::filesystem::path& program, const std::vector<std::string>& arguments) {
  const ScratchFolder scratch;
  const std::string out = scratch.path() / "out";
  const std::string err = scratch.path() / "err";
  std::vector<std::string> words{program};
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, out.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, err.c_str(), O_WRONLY | O_CREAT, 0600);
  pid_t child = 0;
  const int failure = posix_spawnp(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) throw MachineError("cannot start " + program.string() + "; is it built?");

  int status = 0;
  while (waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) throw MachineError("cannot wait for " + program.string());
  }
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), read_text_file(out), read_text_file(err)};
}

Finished run_stepcast(const std::vector<std::string>& arguments) {
  return run_process(build_folder() / "stepcast", arguments);
}

}  // namespace stepcast::testing
