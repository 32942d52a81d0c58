#pragma once

#include <string>
#include <vector>

#include "sim/base/files.hpp"
#include "sim/formats/job_inputs.hpp"
#include "sim/job/resolve.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/paths.hpp"

namespace stepcast::testing {

struct ReadJob {
  JobDraft draft;
  Job job;
  Notes notes;
};

/// Saves `text` as a file named "input", and reads it as the command line would.
inline ReadJob read_job(const std::string& text, const std::vector<std::string>& assignments = {}) {
  const ScratchFolder folder;
  ReadJob read{read_job_inputs(std::vector{folder.write("input", text).string()}, assignments)};
  read.job = resolve(read.draft, read.notes, {.topology = false, .gpus = false});
  return read;
}

inline std::string error_reading(const std::string& text, const std::vector<std::string>& assignments = {}) {
  return input_error_of([&] { read_job(text, assignments); });
}

inline std::string example(const std::string& name) { return read_text_file(source_folder() / "examples" / name); }

}  // namespace stepcast::testing
