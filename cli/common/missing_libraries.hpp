#pragma once

#include <string>
#include <vector>

namespace stepcast::cli {

/// The shared libraries that the loader cannot find for one of our programs. Empty also where it cannot be asked.
std::vector<std::string> missing_libraries(const std::string& program);

}  // namespace stepcast::cli
