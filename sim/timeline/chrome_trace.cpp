#include "sim/timeline/chrome_trace.hpp"

#include <fmt/core.h>

#include <iterator>
#include <string>
#include <utility>

#include "sim/base/document.hpp"
#include "sim/base/files.hpp"
#include "sim/timeline/critical_path.hpp"

namespace stepcast {
namespace {

constexpr std::size_t flush_bytes = std::size_t{1} << 20;

/// Perfetto keeps whole nanoseconds. Rounding both ends, not the length, keeps neighbours from overlapping there.
std::int64_t to_nanoseconds(Picoseconds time) { return (time + 500) / 1000; }
double microseconds(std::int64_t nanoseconds) { return static_cast<double>(nanoseconds) / 1000; }

class TraceWriter {
 public:
  TraceWriter(const Timeline& timeline, const std::filesystem::path& path)
      : timeline_(timeline), file_(path), critical_(timeline.spans.size()) {
    for (const SpanId id : critical_path(timeline)) critical_[id] = true;
  }

  void write() {
    put(R"({{"stepcast":{{"version":{},"step_seconds":{}}},"displayTimeUnit":"ms","traceEvents":[)",
        trace_format_version, to_seconds(timeline_.step_time()));
    for (int index = 0; index < std::ssize(timeline_.classes); ++index) {
      name_track("process", index, -1, timeline_.classes[index].name);
    }
    for (int index = 0; index < std::ssize(timeline_.lanes); ++index) {
      name_track("thread", timeline_.lanes[index].rank_class, index, timeline_.lanes[index].name);
    }
    for (SpanId id = 0; id < std::ssize(timeline_.spans); ++id) write_span(id);
    file_.append(pending_ + "\n]}\n");
    file_.commit();
  }

 private:
  template <class... Args>
  void put(fmt::format_string<Args...> format, Args&&... args) {
    fmt::format_to(std::back_inserter(pending_), format, std::forward<Args>(args)...);
  }

  /// Ids count from 1, since Perfetto takes 0 for the idle task.
  void open_event(int rank_class, int lane) {
    if (pending_.size() > flush_bytes) file_.append(std::exchange(pending_, {}));
    put("{}\n{{\"pid\":{},\"tid\":{},", std::exchange(separator_, ","), rank_class + 1, thread_of(rank_class, lane));
  }

  /// A thread whose id is a process's would be taken for that process's main thread.
  int thread_of(int rank_class, int lane) const {
    return lane < 0 ? rank_class + 1 : static_cast<int>(timeline_.classes.size()) + lane + 1;
  }

  const std::string& quoted(TextId id) {
    while (std::ssize(quoted_) <= id) quoted_.push_back(to_json(timeline_.text(static_cast<TextId>(quoted_.size()))));
    return quoted_[id];
  }

  void name_track(std::string_view track, int rank_class, int lane, const std::string& name) {
    open_event(rank_class, lane);
    put(R"("ph":"M","name":"{}_name","args":{{"name":{}}}}})", track, to_json(name));
    open_event(rank_class, lane);
    put(R"("ph":"M","name":"{}_sort_index","args":{{"sort_index":{}}}}})", track, lane < 0 ? rank_class : lane);
  }

  void write_span(SpanId id) {
    const Span& span = timeline_.spans[id];
    const std::int64_t start = to_nanoseconds(span.start);
    open_event(timeline_.lanes[span.lane].rank_class, span.lane);
    put(R"("ph":"X","name":{},"cat":"{}","ts":{:.3f},"dur":{:.3f},"args":{{"purpose":"{}")", quoted(span.name),
        name_of(span.kind), microseconds(start), microseconds(to_nanoseconds(span.end) - start), name_of(span.purpose));
    if (span.index >= 0) put(R"(,"index":{})", span.index);
    if (span.micro_batch >= 0) put(R"(,"micro_batch":{})", span.micro_batch);
    if (span.bytes > 0) put(R"(,"bytes":{})", span.bytes);
    if (span.algorithm != 0) put(R"(,"algorithm":{})", quoted(span.algorithm));
    write_reasons(span);
    pending_ += critical_[id] ? R"(,"critical":true}})" : "}}";
  }

  void write_reasons(const Span& span) {
    if (span.cause != Cause::unknown && span.cause != Cause::stream) {
      put(R"(,"held_by":"{}")", name_of(span.cause));
      if (span.waited_for != no_span) put(R"(,"waited_for":{})", quoted(timeline_.spans[span.waited_for].name));
    }
    if (span.waiting > 0) put(R"(,"waiting_us":{:.3f})", microseconds(to_nanoseconds(span.waiting)));
    if (span.late_peer != no_span) {
      put(R"(,"late_rank":{})", timeline_.class_of(timeline_.spans[span.late_peer]).first_rank);
    }
    if (span.slowed > 0) put(R"(,"slowed_us":{:.3f})", microseconds(to_nanoseconds(span.slowed)));
    if (span.slowed_by != 0) put(R"(,"slowed_by":{})", quoted(span.slowed_by));
  }

  const Timeline& timeline_;
  AtomicFile file_;
  std::vector<bool> critical_;
  std::vector<std::string> quoted_;
  std::string pending_;
  std::string_view separator_;
};

}  // namespace

void write_chrome_trace(const Timeline& timeline, const std::filesystem::path& path) {
  TraceWriter(timeline, path).write();
}

}  // namespace stepcast
