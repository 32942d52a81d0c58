#pragma once

#include <string>
#include <vector>

namespace stepcast {

/// What the user should hear beside a result.
struct Notes {
  std::vector<std::string> assumptions;  ///< Values that no input stated.
  std::vector<std::string> warnings;     ///< Things that may make the result wrong or surprising.
};

}  // namespace stepcast
