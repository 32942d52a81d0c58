// libFuzzer's entry points. The program's name, fuzz_NAME, chooses the target.

#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>

#include "kernels/cpu/run.hpp"
#include "sim/base/errors.hpp"
#include "tests/fuzz/targets.hpp"
#include "tests/support/paths.hpp"

namespace {

using stepcast::testing::FuzzTarget;

/// Processor time, so that a busy machine causes no false alarm. The sanitizers slow a reader about twentyfold.
constexpr std::clock_t most_ticks_an_input = 20 * CLOCKS_PER_SEC;

/// libFuzzer passes no context to the function that it calls.
const FuzzTarget* chosen = nullptr;

/// Stops as on request, with statistics and status 0. `ulimit -t` counts timer ticks, and can be a fifth off.
void stop_once_time_is_spent(std::clock_t now) {
  static const char* const seconds = std::getenv("STEPCAST_FUZZ_SECONDS");
  if (seconds != nullptr && now / CLOCKS_PER_SEC >= std::strtol(seconds, nullptr, 10)) std::raise(SIGUSR1);
}

}  // namespace

/// In place of the kernels, which parse nothing: it touches the same bytes, for the sanitizer to check.
void stepcast::kernels::cpu::convert(const Segment& segment, float /*factor*/) {
  if (segment.elements == 0) return;
  std::memset(segment.output, 0, segment.elements * sizeof(float));
  std::memcpy(segment.output, segment.input, segment.elements * bytes_of(segment.formats.input));
}

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** argv) {
  const std::string program = std::filesystem::path(**argv).filename();
  for (const FuzzTarget& target : stepcast::testing::fuzz_targets()) {
    if (program == "fuzz_" + std::string(target.name)) chosen = &target;
  }
  if (chosen != nullptr) return 0;
  std::fprintf(stderr, "%s is named after no target\n", program.c_str());
  std::exit(EXIT_FAILURE);
}

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const stepcast::testing::ScratchFolder folder;
  const std::clock_t start = std::clock();
  stop_once_time_is_spent(start);
  try {
    chosen->read({reinterpret_cast<const char*>(data), size}, folder.path() / "input");
  } catch (const stepcast::InputError&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer.
  }
  if (std::clock() - start < most_ticks_an_input) return 0;
  std::fputs("this input takes too long\n", stderr);
  std::abort();
}
