#pragma once

#include <functional>
#include <optional>
#include <variant>
#include <vector>

#include "executor/load/model_load.hpp"
#include "executor/step/launches.hpp"
#include "executor/step/sized_calls.hpp"

namespace stepcast::executor {

/// A point of the step at which the model reads a weight or has written a gradient, on the main stream, or at which
/// the library's caller has a say.
struct Mark {
  enum class Kind {
    weight_use,        ///< The step's first read of the weight.
    partial_gradient,  ///< A gradient that the plan reduces although a later micro-batch adds to it.
    final_gradient,
    // Only for a caller:
    reduced,  ///< The gradients' reductions are issued. What follows, up to the next mark, measures their norm.
    update,   ///< In place of the BeginUpdate kernel, which the caller launches.
  };

  Kind kind = Kind::weight_use;
  int tensor = 0;
};

struct Record {
  Event event{};
};

struct Wait {
  Event event{};
};

/// An operation of the plan, ready to issue.
struct Instruction {
  std::variant<Launches, PreparedExchange, Record, Wait, HostWait, Mark, const LoadList*> body;
  Stream stream = Stream::main;
  const Operation* operation = nullptr;  ///< The first, where several are launched as one.
  std::int64_t bytes = 0;                ///< Of an exchange.
  std::int64_t received_bytes = 0;       ///< From other ranks, without the model's own traffic and the sized calls.
  std::vector<SizedCall> sized_calls;    ///< If there are any, they are the whole exchange.
};

/// A rank's program in the terms of its device.
struct Script {
  std::vector<std::vector<Instruction>> variants;  ///< As the program's.
  std::vector<std::pair<StreamId, Stream>> side_streams;
  std::vector<Event> events;
  std::vector<kernels::BeginUpdate> decisions;  ///< For a caller: one for each variant.
  std::optional<Team> world;                    ///< For a caller: a team of all ranks, if there are several.
};

struct ScriptOptions {
  /// Runs the model's own kernels and traffic, which are otherwise left out. It must outlive the script.
  ModelLoad* load = nullptr;
  /// With a load: replaces each launch of collectives or transfers, given its first operation and its bytes.
  std::function<StandIn(const Operation&, std::int64_t)> stand_in;
  bool for_caller = false;
};

/// Creates the communicators, so all ranks must call it.
Script write_script(Rank& rank, const ScriptOptions& options = {});

}  // namespace stepcast::executor
