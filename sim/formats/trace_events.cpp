#include "sim/formats/trace_events.hpp"

#include <fmt/core.h>
#include <zlib.h>

#include <algorithm>
#include <filesystem>
#include <istream>
#include <memory>
#include <nlohmann/json.hpp>
#include <vector>

#include "sim/base/decoding.hpp"
#include "sim/base/document.hpp"
#include "sim/base/errors.hpp"
#include "sim/base/setting.hpp"
#include "sim/base/text.hpp"
#include "sim/job/job.hpp"
#include "sim/timeline/chrome_trace.hpp"

namespace stepcast {
namespace {

using Json = nlohmann::json;

constexpr std::size_t chunk_bytes = std::size_t{1} << 18;
constexpr double most_elements = 1e15;
constexpr double cuda_device_type = 1;  // In PyTorch's c10::DeviceType.
constexpr std::int64_t max_trace_bytes = std::int64_t{16} << 30;
/// The library keeps all that it has read since the last number or string.
constexpr std::int64_t max_bytes_between_values = std::int64_t{16} << 20;

/// The file's text, a chunk at a time. Kernels' names may hold bytes that are not UTF-8; those become "?".
class TraceText : public std::streambuf {
 public:
  TraceText(const std::string& path, ReadProgress progress)
      : path_(path), file_(gzopen(path.c_str(), "rb"), gzclose), progress_(std::move(progress)) {
    if (!file_) throw InputError({path}, "the file cannot be opened; check the path and its permissions");
    std::error_code error;
    const auto size = std::filesystem::file_size(path, error);
    file_bytes_ = error ? 0 : static_cast<std::int64_t>(size);
  }

  /// The first chunk.
  std::string_view start() {
    return sgetc() == traits_type::eof() ? std::string_view() : std::string_view(eback(), egptr());
  }
  int line() const {
    return static_cast<int>(std::min<std::int64_t>(lines_ + std::count(eback(), gptr(), '\n'), 2'000'000'000));
  }
  bool ended() const { return ended_; }
  void note_value() { bytes_at_last_value_ = bytes_; }

 protected:
  int_type underflow() override {
    const bool first = !encoding_;
    lines_ += std::count(eback(), egptr(), '\n');
    chunk_.clear();
    while (chunk_.empty() && !ended_) read_chunk();
    if (first && chunk_.starts_with("\xef\xbb\xbf")) chunk_.replace(0, 3, "   ");
    setg(chunk_.data(), chunk_.data(), chunk_.data() + chunk_.size());
    if (progress_) progress_(gzoffset(file_.get()), file_bytes_);
    check_limits();
    return ended_ ? traits_type::eof() : traits_type::to_int_type(*gptr());
  }

 private:
  void read_chunk() {
    const std::size_t left_over = undecoded_.size();
    undecoded_.resize(left_over + chunk_bytes);
    const int count = gzread(file_.get(), undecoded_.data() + left_over, chunk_bytes);
    if (count < 0) throw InputError({path_}, "the file cannot be read or decompressed; copy it again");
    undecoded_.resize(left_over + count);
    bytes_ += count;
    ended_ = count == 0;
    if (!encoding_) encoding_ = encoding_of(undecoded_);
    undecoded_.erase(0, append_decoded(undecoded_, *encoding_, chunk_));
  }

  void check_limits() const {
    if (std::max(bytes_, file_bytes_) > max_trace_bytes) {
      throw InputError({path_}, fmt::format("holds more than the limit of {} GiB of text; profile fewer steps",
                                            max_trace_bytes >> 30));
    }
    if (bytes_ - bytes_at_last_value_ > max_bytes_between_values) {
      throw InputError({path_, line()},
                       fmt::format("one value or gap passes the limit of {} MiB; export the trace again",
                                   max_bytes_between_values >> 20));
    }
  }

  std::string path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
  ReadProgress progress_;
  std::optional<Encoding> encoding_;
  std::string undecoded_;
  std::string chunk_;
  std::int64_t bytes_ = 0;  ///< After decompression.
  std::int64_t bytes_at_last_value_ = 0;
  std::int64_t file_bytes_ = 0;
  std::int64_t lines_ = 1;
  bool ended_ = false;
};

/// Receives the library's parsing events, and holds one trace event at a time.
class EventCollector {
 public:
  EventCollector(const std::string& path, TraceText& text, const std::function<void(TraceEvent&)>& visit)
      : path_(path), text_(text), visit_(visit) {}

  bool null() { return true; }
  bool boolean(bool) { return true; }
  bool binary(Json::binary_t&) { return true; }
  bool number_integer(std::int64_t integer) { return number(static_cast<double>(integer)); }
  bool number_unsigned(std::uint64_t integer) { return number(static_cast<double>(integer)); }
  bool number_float(double value, const std::string&) { return number(value); }
  bool string(std::string& text);
  bool start_object(std::size_t) { return open(); }
  bool start_array(std::size_t);
  bool end_object();
  bool end_array();
  bool key(std::string& name) {
    text_.note_value();
    keys_.back() = name;
    return true;
  }
  bool parse_error(std::size_t, const std::string&, const Json::exception&) {
    throw InputError(
        {path_, text_.line()},
        text_.ended()
            ? "the trace stops before it is complete; the profiler may have been killed, or the copy cut short"
            : "this is not valid JSON; export the trace again");
  }

  const TraceHeader& header() const { return header_; }

 private:
  bool open();
  bool number(double value);
  void argument(double value);
  /// 1 inside an event, 2 inside its arguments; 0 or less outside.
  int level() const { return events_depth_ == 0 ? 0 : static_cast<int>(keys_.size() - events_depth_); }
  bool in_argument(std::string_view name) const {
    return level() >= 2 && keys_[events_depth_] == "args" && keys_[events_depth_ + 1] == name;
  }

  const std::string& path_;
  TraceText& text_;
  const std::function<void(TraceEvent&)>& visit_;
  std::vector<std::string> keys_;  ///< The current one of each open object; empty for a list.
  std::size_t events_depth_ = 0;
  TraceEvent event_;
  bool has_start_ = false;
  double first_input_ = 0;
  bool first_input_done_ = false;
  TraceHeader header_;
};

bool EventCollector::open() {
  if (std::ssize(keys_) == max_document_depth) throw InputError({path_, text_.line()}, "the JSON is nested too deeply");
  keys_.emplace_back();
  return true;
}

bool EventCollector::start_array(std::size_t) {
  if (keys_.empty() || (events_depth_ == 0 && keys_.size() == 1 && keys_[0] == "traceEvents"))
    events_depth_ = keys_.size() + 1;
  return open();
}

bool EventCollector::end_array() {
  if (keys_.size() == events_depth_) events_depth_ = 0;
  if (in_argument("Input Dims")) first_input_done_ = true;
  keys_.pop_back();
  return true;
}

bool EventCollector::end_object() {
  if (level() == 1) {
    if (event_.phase == "X" && !has_start_)
      throw InputError({path_, text_.line()}, "this event has no time, \"ts\"; export the trace again");
    has_start_ = false;
    if (event_.elements == 0) event_.elements = static_cast<std::int64_t>(first_input_);
    visit_(event_);
    event_ = {};
    first_input_ = 0;
    first_input_done_ = false;
  }
  keys_.pop_back();
  return true;
}

void EventCollector::argument(double value) {
  const double count = std::clamp(value, 0.0, most_elements);
  if (in_argument("correlation")) {
    event_.correlation = static_cast<std::int64_t>(count);
  } else if (in_argument("In msg nelems") || in_argument("Out msg nelems")) {
    event_.elements = std::max(event_.elements, static_cast<std::int64_t>(count));
  } else if (in_argument("Group size")) {
    event_.group_size = static_cast<int>(std::min<double>(count, max_ranks));
  } else if (in_argument("waiting_us")) {
    event_.waiting_us = count;
  } else if (in_argument("blocks per SM")) {
    event_.blocks_per_sm = count;
  } else if (in_argument("Total Allocated")) {
    event_.allocated_bytes = static_cast<std::int64_t>(count);
  } else if (in_argument("Device Type")) {
    event_.on_gpu = value == cuda_device_type;
  } else if (in_argument("Input Dims") && !first_input_done_) {
    first_input_ = std::min(most_elements, std::max(first_input_, 1.0) * count);
  }
}

bool EventCollector::number(double value) {
  text_.note_value();
  if (keys_.size() == 2 && keys_[0] == "stepcast" && keys_[1] == "version") {
    require_known_version({"version", value, {path_}}, trace_format_version);
  }
  if (keys_.size() == 2 && keys_[0] == "stepcast" && keys_[1] == "step_seconds") header_.step_us = value * 1e6;
  if (level() > 1) argument(value);
  if (level() == 1) {
    const std::string& key = keys_.back();
    has_start_ = has_start_ || key == "ts";
    if (key == "ts") event_.start_us = value;
    if (key == "dur") event_.duration_us = value;
    if (key == "pid") event_.process = fmt::format("{}", value);
    if (key == "tid") event_.thread = fmt::format("{}", value);
  } else if (keys_.size() == 2 && keys_[0] == "distributedInfo" && value >= 0 && value <= max_ranks) {
    if (keys_[1] == "rank") header_.rank = static_cast<int>(value);
    if (keys_[1] == "world_size") header_.world_size = static_cast<int>(value);
  }
  return true;
}

bool EventCollector::string(std::string& text) {
  text_.note_value();
  const bool may_be_number = !text.empty() && text.front() >= '0' && text.front() <= '9';
  if (const auto quoted = may_be_number ? parse_number(text) : std::nullopt) number(*quoted);
  if (level() == 1) {
    const std::string& key = keys_.back();
    if (key == "ph") event_.phase = text;
    if (key == "cat") event_.category = text;
    if (key == "name") event_.name = text;
    if (key == "pid") event_.process = text;
    if (key == "tid") event_.thread = text;
  } else if (level() > 1) {
    if (in_argument("dtype") || (in_argument("Input type") && event_.type.empty())) event_.type = text;
    if (in_argument("Collective name")) event_.collective = text;
    if (in_argument("Process Group Ranks")) event_.group = text;
    if (in_argument("Process Group Description")) event_.group_description = text;
    if (in_argument("purpose")) event_.purpose = text;
  }
  return true;
}

}  // namespace

bool is_trace_file(const std::string& path) {
  // Looking into a pipe would use it up.
  if (std::error_code error; !std::filesystem::is_regular_file(path, error)) return false;
  TraceText text(path, {});
  std::string_view start = trim(text.start());
  while (start.starts_with("//")) start = trim(start.substr(std::min(start.find('\n'), start.size())));
  const auto has = [&](std::string_view part) { return contains(start, part); };
  return start.starts_with('{') ? has("\"traceEvents\"") || has("\"schemaVersion\"")
                                : start.starts_with('[') && has("\"ph\"");
}

TraceHeader read_trace_events(const std::string& path, const std::function<void(TraceEvent&)>& visit,
                              const ReadProgress& progress) {
  TraceText text(path, progress);
  std::istream stream(&text);
  EventCollector collector(path, text, visit);
  Json::sax_parse(stream, &collector, Json::input_format_t::json, /*strict=*/true, /*ignore_comments=*/true);
  return collector.header();
}

}  // namespace stepcast
