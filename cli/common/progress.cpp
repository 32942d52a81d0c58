#include "cli/common/progress.hpp"

#include <unistd.h>

#include <cstdio>

#include "cli/common/print.hpp"
#include "sim/base/text.hpp"
#include "sim/base/units.hpp"

namespace stepcast::cli {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds first_delay{400};
constexpr std::chrono::milliseconds redraw_interval{100};
constexpr const char* clear_line = "\r\x1b[K";

}  // namespace

Progress::Progress(std::string label, Listener* listener)
    : label_(std::move(label)),
      listener_(listener),
      on_terminal_(isatty(STDERR_FILENO) == 1),
      next_draw_(Clock::now() + first_delay) {}

Progress::~Progress() {
  if (shown_) std::fputs(clear_line, stderr);
}

void Progress::update(std::int64_t done, std::int64_t total) {
  if (listener_ != nullptr) return listener_->take_progress(label_, done, total);
  if (!on_terminal_) return;
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || Clock::now() < next_draw_) return;
  next_draw_ = Clock::now() + redraw_interval;
  shown_ = true;
  const std::string count = format_count(done) + (total > 0 ? " of " + format_count(total) : "");
  std::fprintf(stderr, "%s%s: %s", clear_line, printable(label_).c_str(), count.c_str());
}

}  // namespace stepcast::cli
