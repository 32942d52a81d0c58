#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "sim/formats/launch_settings.hpp"

namespace stepcast {

inline constexpr int max_interpolation_depth = 32;

/// A Hydra configuration by dotted path. Later files and overrides win, and interpolations see the result.
class HydraConfig {
 public:
  /// Adds a value, or every value of a mapping.
  void add(const Setting& setting);
  /// Removes a path and all below it.
  void remove(const std::string& path);
  /// Whether a value has this path, or an interpolation refers to it.
  bool mentions(const std::string& path) const;
  std::vector<std::string> paths() const;

  /// Every value with its ${...} resolved. One that cannot be resolved says why, and is no error until it is needed.
  std::vector<LaunchSettings::Entry> resolved() const;

 private:
  std::map<std::string, Setting> leaves_;  ///< By path in lower case. A list is one leaf.
};

}  // namespace stepcast
