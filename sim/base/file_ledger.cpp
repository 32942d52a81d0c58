#include "sim/base/file_ledger.hpp"

#include <fmt/core.h>

#include <filesystem>
#include <map>
#include <mutex>
#include <set>

#include "sim/base/files.hpp"

namespace stepcast {
namespace {

namespace fs = std::filesystem;

struct Use {
  std::string path;
  std::string role;
  std::string continues;

  auto operator<=>(const Use&) const = default;
};

/// Where the file is or will be. A link may lead to one that another output is about to make.
fs::path place_of(fs::path path) {
  constexpr int most_links = 40;
  std::error_code ignored;
  for (int links = 0; links < most_links && fs::is_symlink(path, ignored); ++links)
    path = path.parent_path() / fs::read_symlink(path, ignored);
  const fs::path place = fs::weakly_canonical(fs::absolute(path, ignored), ignored);
  return place.empty() ? path : place;
}

bool is_same_file(const fs::path& one, const fs::path& other) {
  std::error_code ignored;
  if (!fs::exists(one, ignored)) return place_of(one) == place_of(other);
  return fs::is_regular_file(one, ignored) && fs::equivalent(one, other, ignored);
}

void require_apart(const Use& output, const Use& other) {
  if (other.role == output.continues || !is_same_file(output.path, other.path)) return;
  const std::string alias = other.path == output.path ? "" : " (" + other.path + ")";
  throw FileClash({output.role},
                  fmt::format("{} is also {}{}, and would be lost; name another file", output.path, other.role, alias));
}

}  // namespace

struct FileLedger::State {
  void require_unused(const Use& output) const {
    for (const Use& input : inputs) require_apart(output, input);
    for (const Use& other : outputs) require_apart(output, other);
  }

  std::mutex mutex;
  std::set<Use> inputs;
  std::set<Use> outputs;
  std::map<std::string, std::string> texts;
};

FileLedger::FileLedger() : state_(std::make_shared<State>()) {}

std::string FileLedger::read_text(const std::string& path) const {
  {
    const std::lock_guard lock(state_->mutex);
    if (const auto held = state_->texts.find(path); held != state_->texts.end()) return held->second;
  }
  std::string text = read_text_file(path);
  add_input(path);
  return text;
}

void FileLedger::hold_text(const std::string& name, std::string text) const {
  const std::lock_guard lock(state_->mutex);
  state_->texts[name] = std::move(text);
}

bool FileLedger::holds_text(const std::string& name) const {
  const std::lock_guard lock(state_->mutex);
  return state_->texts.contains(name);
}

void FileLedger::add_input(const std::string& path, std::string_view role) const {
  const std::lock_guard lock(state_->mutex);
  const Use input{path, std::string(role)};
  for (const Use& output : state_->outputs) require_apart(output, input);
  state_->inputs.insert(input);
}

void FileLedger::add_output(const std::string& path, std::string_view role, std::string_view continues) const {
  const std::lock_guard lock(state_->mutex);
  const Use output{path, std::string(role), std::string(continues)};
  if (state_->outputs.contains(output)) return;
  state_->require_unused(output);
  state_->outputs.insert(output);
}

void FileLedger::require_unused(const std::string& path, std::string_view role) const {
  const std::lock_guard lock(state_->mutex);
  state_->require_unused({path, std::string(role)});
}

}  // namespace stepcast
