#include "cli/common/missing_libraries.hpp"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <set>

#include "sim/base/text.hpp"

namespace stepcast::cli {
namespace {

/// What `ldd` would print. A loader that does not know the variable runs the program, which only prints its version.
std::string loader_listing(const std::string& program) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) return {};
  const pid_t child = ::fork();
  if (child == 0) {
    ::dup2(ends[1], STDOUT_FILENO);
    ::dup2(ends[1], STDERR_FILENO);
    ::setenv("LD_TRACE_LOADED_OBJECTS", "1", 1);
    ::execl(program.c_str(), program.c_str(), "--version", nullptr);
    ::_exit(EXIT_FAILURE);
  }
  ::close(ends[1]);
  std::string listing;
  std::array<char, 4096> piece{};
  for (ssize_t size = 0; (size = ::read(ends[0], piece.data(), piece.size())) > 0;) listing.append(piece.data(), size);
  ::close(ends[0]);
  if (child > 0) ::waitpid(child, nullptr, 0);
  return listing;
}

}  // namespace

std::vector<std::string> missing_libraries(const std::string& program) {
  const std::string listing = loader_listing(program);
  std::set<std::string> missing;
  for (const std::string_view line : split(listing, '\n')) {
    if (const std::size_t arrow = line.find(" => not found"); arrow != std::string_view::npos)
      missing.emplace(trim(line.substr(0, arrow)));
  }
  return {missing.begin(), missing.end()};
}

}  // namespace stepcast::cli
