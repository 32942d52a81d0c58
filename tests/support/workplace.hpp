#pragma once

#include <map>
#include <string>

#include "tests/support/paths.hpp"
#include "tests/support/process.hpp"

namespace stepcast::testing {

/// A user's folder, in which shell commands find the `stepcast` of this build.
class Workplace : public ScratchFolder {
 public:
  Finished shell(const std::string& command) const;
  /// The message with which the command exits 2, leaving every file as it was. Otherwise, what happened instead.
  std::string refusal(const std::string& command) const;

 private:
  std::map<std::string, std::string> contents() const;
};

}  // namespace stepcast::testing
