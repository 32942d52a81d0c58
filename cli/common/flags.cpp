#include "cli/common/flags.hpp"

#include <filesystem>
#include <system_error>

#include "sim/base/files.hpp"

namespace stepcast::cli {

std::optional<std::string> output_path(const Arguments& arguments, const std::string& flag) {
  std::optional<std::string> path = arguments.value(flag);
  if (!path) return path;
  if (path->empty()) throw InputError({flag}, "the path is empty; name a file");
  arguments.ledger.add_output(*path, flag);
  // A pipe must be opened only once.
  if (std::error_code ignored; !std::filesystem::is_other(*path, ignored)) const AtomicFile trial(*path);
  return path;
}

}  // namespace stepcast::cli
