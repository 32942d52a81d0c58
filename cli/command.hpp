#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "sim/base/file_ledger.hpp"

namespace stepcast::cli {

/// A flag of one command, beside the common --cluster, --gpus, --set and --json.
struct Flag {
  std::string name;        ///< With its dashes: "--trace".
  std::string value_name;  ///< "OUT"; empty for a switch.
  std::string help;
  std::string short_name;  ///< "-o", or empty.
  bool many = false;       ///< Takes several values, and may be repeated.
};

class Listener;

/// A parsed command line, and what lasts as long as its command.
struct Arguments {
  std::vector<std::string> files;
  std::optional<std::string> cluster;
  std::optional<std::string> gpus;
  std::vector<std::string> sets;  ///< Each is KEY=VALUE.
  bool json = false;
  std::map<std::string, std::vector<std::string>> flags;  ///< The command's own that were given, by long name.
  FileLedger ledger;                                      ///< Every file that the command reads or writes.
  Listener* listener = nullptr;  ///< Set where a program calls the command, and the terminal is not to hear of it.

  bool has(const std::string& flag) const { return flags.contains(flag); }
  std::optional<std::string> value(const std::string& flag) const {
    const auto found = flags.find(flag);
    return found == flags.end() || found->second.empty() ? std::nullopt : std::optional(found->second.back());
  }
};

/// One command, declared as data so that only one file includes CLI11. `run` reports failure by throwing one of the
/// errors of sim/base/errors.hpp.
struct Command {
  std::string name;
  std::string summary;
  std::string example;
  std::vector<Flag> flags;
  std::function<void(const Arguments&)> run;
};

}  // namespace stepcast::cli
