#pragma once

#include <cstdint>
#include <string>

#include "cli/command.hpp"
#include "sim/base/notes.hpp"
#include "sim/base/value.hpp"

namespace stepcast::cli {

/// Takes what a command would print under --json, for a program that calls it.
class Listener {
 public:
  virtual ~Listener() = default;

  virtual void take_json(const Value& json) = 0;
  virtual void take_warnings(const Notes& notes) = 0;
  /// Called from any thread. What it throws ends the command.
  virtual void take_progress(const std::string& label, std::int64_t done, std::int64_t total) = 0;
};

// To the command's listener, or else printed.

void give_json(const Arguments& arguments, const Value& json);
void give_warnings(const Arguments& arguments, const Notes& notes);

}  // namespace stepcast::cli
