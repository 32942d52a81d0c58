#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "sim/base/errors.hpp"

namespace stepcast {

/// An output would replace an input or another output.
struct FileClash : InputError {
  using InputError::InputError;
};

/// Every file that one command reads or writes. Whichever of two uses of a file is entered second throws a FileClash,
/// unless both only read. Links and other spellings of a path count as the file; pipes and devices never clash.
///
/// Copies share their entries, and any thread may use one. A caller that writes nothing can pass `{}`.
class FileLedger {
 public:
  FileLedger();

  /// `read_text_file`, for an input.
  std::string read_text(const std::string& path) const;
  /// Text that stands for a file of that name, such as a job that a program has made.
  void hold_text(const std::string& name, std::string text) const;
  bool holds_text(const std::string& name) const;

  /// For a file that something else reads. Messages call it by `role`.
  void add_input(const std::string& path, std::string_view role = "an input") const;
  /// `role` is the flag that names it. It may replace the input whose role is `continues`, as a checkpoint does.
  void add_output(const std::string& path, std::string_view role, std::string_view continues = {}) const;
  /// For an output that is written at once, and may be read or written again later.
  void require_unused(const std::string& path, std::string_view role) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace stepcast
