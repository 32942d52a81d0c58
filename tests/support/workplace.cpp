#include "tests/support/workplace.hpp"

#include <fstream>
#include <iterator>

namespace stepcast::testing {

Finished Workplace::shell(const std::string& command) const {
  return run_process("bash", {"-c", R"(cd "$1" && PATH=$2:$PATH && )" + command, "bash", path(), build_folder()});
}

std::string Workplace::refusal(const std::string& command) const {
  const auto before = contents();
  const Finished finished = shell(command);
  if (contents() != before) return "files changed";
  return finished.status == 2 ? finished.err : "exit status " + std::to_string(finished.status);
}

std::map<std::string, std::string> Workplace::contents() const {
  std::map<std::string, std::string> files;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(path())) {
    if (!entry.is_regular_file()) continue;
    std::ifstream stream(entry.path(), std::ios::binary);
    files[entry.path()].assign(std::istreambuf_iterator<char>(stream), {});
  }
  return files;
}

}  // namespace stepcast::testing
