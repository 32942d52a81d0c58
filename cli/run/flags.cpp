#include "cli/run/flags.hpp"

#include <array>
#include <limits>

#include "cli/common/flags.hpp"

namespace stepcast::cli {
namespace {

constexpr std::int64_t default_steps = 10;
constexpr int most_local_ranks = 1024;
constexpr double longest_timeout_seconds = 1e7;

/// Only a checkpoint may replace the one that it continues. The outputs are not tried here: under mpirun only rank 0
/// writes, so another rank may lack the folder.
void enter_files(const Arguments& arguments) {
  for (const char* flag : {"--weights", "--gradients", "--resume"}) {
    if (const auto path = arguments.value(flag)) arguments.ledger.add_input(*path, flag);
  }
  if (const auto path = arguments.value("--save")) arguments.ledger.add_output(*path, "--save", "--resume");
  if (const auto path = arguments.value("--trace")) arguments.ledger.add_output(*path, "--trace");
}

}  // namespace

LaunchFlags read_launch_flags(const Arguments& arguments) {
  LaunchFlags flags;
  if (const auto backend = setting_of(arguments, "--backend")) {
    flags.backend = static_cast<executor::Backend>(backend->choice(std::array<std::string, 2>{"cpu", "cuda"}));
  }
  if (const auto ranks = setting_of(arguments, "--ranks"))
    flags.ranks = static_cast<int>(ranks->integer(1, most_local_ranks));
  if (const auto timeout = setting_of(arguments, "--timeout"))
    flags.timeout_seconds = timeout->positive(longest_timeout_seconds);
  return flags;
}

std::vector<Flag> run_flags() {
  return with_launch_flags(
      {{"--steps", "N", "How many steps to run (10)"},
       {"--no-load", "", "Runs the optimizer alone, without the model's forward and backward load"},
       {"--weights", "F", "Starts from the weights of a safetensors file, not from seeded ones"},
       {"--gradients", "F", "Takes the gradients from a safetensors file, not from the seeded generator"},
       {"--save", "F", "Writes a checkpoint after the last step, or on SIGTERM"},
       {"--resume", "F", "Continues from a checkpoint of any layout and rank count"},
       {"--drop-state", "", "Lets --resume leave out or round the state that this optimizer does not keep"},
       {"--overwrite", "", "Lets --save replace weights, or a checkpoint of more steps"},
       {"--trace", "OUT", "Writes the last step's measured timeline, for Perfetto"},
       {"--seed", "N", "Of the generated weights and gradients (0)"},
       {"--loss-scale-window", "N",
        "Halves the loss scale on overflow, and doubles it after N steps without; 0 fixes it"}});
}

executor::RunOptions read_run_options(const Arguments& arguments) {
  const auto integer = [&](const std::string& flag, std::int64_t least, std::int64_t most, std::int64_t otherwise) {
    return arguments.has(flag) ? setting_of(arguments, flag)->integer(least, most) : otherwise;
  };
  const auto path = [&](const std::string& flag) {
    if (arguments.value(flag) == "") throw InputError({flag}, "the path is empty; name a file");
    return arguments.value(flag).value_or("");
  };
  if (arguments.has("--weights") && arguments.has("--resume")) {
    throw InputError("--weights and --resume both give the first weights; leave one out");
  }
  enter_files(arguments);

  constexpr int most = std::numeric_limits<int>::max();
  return {.steps = integer("--steps", 0, most, default_steps),
          .seed = static_cast<std::uint64_t>(integer("--seed", 0, most, 0)),
          .loss_scale_window = arguments.has("--loss-scale-window")
                                   ? std::optional(static_cast<int>(integer("--loss-scale-window", 0, most, 0)))
                                   : std::nullopt,
          .with_load = !arguments.has("--no-load"),
          .weights = path("--weights"),
          .gradients = path("--gradients"),
          .resume = path("--resume"),
          .save = path("--save"),
          .trace = path("--trace"),
          .drops_state = arguments.has("--drop-state"),
          .overwrites = arguments.has("--overwrite")};
}

std::vector<std::string> words_of(const std::string& command, const Arguments& arguments) {
  std::vector<std::string> words{command};
  words.insert(words.end(), arguments.files.begin(), arguments.files.end());
  if (arguments.cluster) words.push_back("--cluster=" + *arguments.cluster);
  if (arguments.gpus) words.push_back("--gpus=" + *arguments.gpus);
  for (const std::string& assignment : arguments.sets) words.insert(words.end(), {"--set", assignment});
  if (arguments.json) words.emplace_back("--json");
  for (const auto& [flag, values] : arguments.flags) {
    if (flag == "--ranks") continue;
    if (values.empty()) words.push_back(flag);
    for (const std::string& value : values) words.insert(words.end(), {flag, value});
  }
  return words;
}

}  // namespace stepcast::cli
