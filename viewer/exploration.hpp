#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "sim/job/resolve.hpp"
#include "tuner/sweep.hpp"
#include "tuner/tuning.hpp"
#include "viewer/session.hpp"

namespace stepcast::viewer {

// Two ways to look at many settings at once. Each starts from what the session shows, works on a thread of its own,
// and gives its candidates as edits of the session's baseline.

/// Shared between a task and the drawing thread.
struct TaskControl {
  std::atomic<std::int64_t> done = 0;
  std::atomic<bool> cancelled = false;
};

/// A run of the tuner.
class Search {
 public:
  struct Result {
    Tuning tuning;
    std::vector<Trial> trials;
    Session::Edits start;  ///< Those in force when it began.
    Resolver resolver;     ///< Of the draft with those edits.

    Session::Edits edits_for(const std::vector<OptionChange>& changes) const;
    Session::Edits edits_for(const Job& job) const;
  };

  explicit Search(std::function<void()> wake) : wake_(wake), worker_(std::move(wake)) {}
  Search(const Search&) = delete;
  Search& operator=(const Search&) = delete;
  ~Search() { cancel(); }

  /// The session must hold a job and have no problem.
  void start(const Session& session, bool tunes_layout);
  /// It ends soon, with the best so far.
  void cancel() { control_->cancelled = true; }
  /// Takes up a finished run, and forgets one that belongs to another baseline.
  void update(const Session& session);
  void wait() { worker_.finish(); }

  bool running() const { return worker_.busy(); }
  std::int64_t simulated() const { return control_->done; }
  const std::optional<Result>& result() const { return result_; }
  const std::string& failure() const { return failure_; }

 private:
  std::function<void()> wake_;
  std::shared_ptr<TaskControl> control_ = std::make_shared<TaskControl>();
  SharedDocument baseline_;
  std::optional<Result> result_;
  std::string failure_;
  Worker worker_;
};

/// The step time over two settings, with all others as the session has them.
class HeatMap {
 public:
  explicit HeatMap(std::function<void()> wake) : worker_(std::move(wake)) {}
  HeatMap(const HeatMap&) = delete;
  HeatMap& operator=(const HeatMap&) = delete;
  ~HeatMap() { control_->cancelled = true; }

  /// Takes up a finished map, and starts another if the job has changed in anything but the two keys.
  void update(const Session& session);
  void wait() { worker_.finish(); }

  /// The keys to choose from.
  const std::vector<KeyValues>& axes() const { return axes_; }
  /// 0 is the rows' and 1 the columns'.
  const std::string& key(int side) const { return keys_.at(side); }
  void choose(int side, const std::string& key);

  bool running() const { return worker_.busy(); }
  const std::optional<Sweep>& sweep() const { return sweep_; }
  const std::string& failure() const { return failure_; }
  Session::Edits edits_for(const Session& session, const SweepRow& cell) const;

 private:
  void find_axes(const Simulated& simulated);
  bool differs_elsewhere(const Job& job) const;
  void start(const JobDraft& draft);

  std::vector<KeyValues> axes_;
  std::array<std::string, 2> keys_;
  SharedDocument seen_;
  SharedDocument mapped_;
  std::shared_ptr<TaskControl> control_ = std::make_shared<TaskControl>();
  std::optional<Sweep> sweep_;
  std::string failure_;
  Worker worker_;
};

}  // namespace stepcast::viewer
