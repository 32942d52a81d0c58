#include "tests/support/paths.hpp"

#include <cstdlib>
#include <string>

#include "sim/base/errors.hpp"
#include "sim/base/files.hpp"

namespace stepcast::testing {

std::filesystem::path source_folder() { return STEPCAST_SOURCE_DIR; }
std::filesystem::path build_folder() { return STEPCAST_BINARY_DIR; }

ScratchFolder::ScratchFolder() {
  std::string name = std::filesystem::temp_directory_path() / "stepcast-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw MachineError("cannot create " + name);
  path_ = name;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::filesystem::path ScratchFolder::write(std::string_view name, std::string_view content) const {
  write_file(path_ / name, content);
  return path_ / name;
}

}  // namespace stepcast::testing
