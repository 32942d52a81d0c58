#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "sim/base/file_ledger.hpp"
#include "viewer/document.hpp"
#include "viewer/worker.hpp"

namespace stepcast::viewer {

/// What some files hold: a job, a measured step, or both.
struct Opened {
  SharedDocument job;
  SharedDocument trace;
};

/// What the command line's code lends the viewer, so that both read and warn alike. They are called off the drawing
/// thread.
struct Services {
  /// The files' own settings go on top of `beneath`.
  std::function<Opened(const std::vector<std::string>& paths, const JobDraft& beneath)> open;
  Adviser advise;
  std::function<void()> wake = [] {};
  FileLedger ledger;  ///< Knows what `open` has read.
};

/// A failure to show. What was open stays open.
struct Problem {
  std::string key;  ///< The setting last changed, or empty where a file is to blame.
  std::string message;
};

/// What is open, and the user's changes to it. Only the drawing thread calls it; the work happens on another.
class Session {
 public:
  /// Each key's value as it would follow `--set KEY=`.
  using Edits = std::map<std::string, std::string>;

  explicit Session(Services services);

  void show(const Opened& opened);
  void open(std::vector<std::string> paths);
  void set_reference(SharedDocument reference) { reference_ = std::move(reference); }
  void open_reference(std::vector<std::string> paths);

  void edit(const std::string& key, std::string text);
  void revert(const std::string& key);
  void set_edits(Edits edits);

  void keep_as_baseline();
  /// Writes the current job, but never over a file that was opened.
  void save_job(const std::string& path);

  /// Takes up finished work.
  void update() { worker_.collect(); }
  void wait() { worker_.finish(); }
  bool busy() const { return worker_.busy(); }

  /// Each may be null. `current` is the baseline with the latest valid edits, and `reference` what to compare it with.
  const SharedDocument& baseline() const { return baseline_; }
  const SharedDocument& current() const { return current_; }
  const SharedDocument& reference() const { return reference_; }
  const Edits& edits() const { return edits_; }
  const std::optional<Problem>& problem() const { return problem_; }
  void dismiss_problem() { problem_.reset(); }

 private:
  void attempt(std::string key, Worker::Task task);
  void simulate_edits(std::string changed_key);
  JobDraft assumed_cluster() const;

  Services services_;
  SharedDocument baseline_;
  SharedDocument current_;
  SharedDocument reference_;
  Edits edits_;
  std::optional<Problem> problem_;
  Worker worker_;
};

/// The settings in which the second job differs from the first, ready to paste.
std::string change_in_users_terms(const Document& before, const Document& after);

/// A value as a user would type it; empty for null.
std::string typed(const Value& value);

}  // namespace stepcast::viewer
