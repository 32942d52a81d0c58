#pragma once

#include <string>
#include <string_view>

#include "sim/base/value.hpp"

namespace stepcast {

/// `parse_json` that stops as soon as the text passes a limit of a job's files.
Value parse_job_json(std::string_view text, const std::string& source);
/// `parse_json` with room for every entry that a safetensors header can hold.
Value parse_tensor_file_json(std::string_view text, const std::string& source);

}  // namespace stepcast
