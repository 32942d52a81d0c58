#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "sim/engine/device.hpp"
#include "sim/engine/fifo.hpp"
#include "sim/engine/steady_state.hpp"

namespace stepcast::engine {

/// The thread that issues one class's operations. It keeps its own clock and stamps each launch with it, so it needs
/// no events of its own while nothing blocks it.
///
/// Before a sealed call it lets the simulation catch up, which changes no time. If the device is then idle, the call
/// runs as it did before, and the host books that earlier run instead of issuing it again.
class Host {
 public:
  Host(World& world, Device& device, SteadyState& steady_state, int rank_class);

  /// Goes on until it is blocked. Returns whether it did anything.
  bool run();

 private:
  /// How an excerpt ran on an idle device.
  struct Precedent {
    Picoseconds lead = 0;  ///< How far the host was ahead at its start.
    bool starved = false;  ///< If not, any longer lead gives the same run.
    Picoseconds duration = 0;
    Breakdown parts;
  };
  struct ExcerptHistory {
    std::optional<bool> secluded;
    std::vector<Precedent> precedents;
  };
  /// The state at the start of a run that will become a precedent.
  struct Observation {
    int excerpt = 0;
    Picoseconds start = 0;
    Picoseconds lead = 0;
    std::int64_t starvations = 0;
    Breakdown totals;
  };

  /// A straggler's last transfer, which is in the last repeat of its passage.
  struct LateTransfer {
    const Passage* passage = nullptr;
    const Instruction* instruction = nullptr;
    Picoseconds delay = 0;
  };

  LateTransfer find_late_transfer() const;
  Picoseconds delay_of(const Instruction& instruction) const;
  bool proceed();
  void issue();
  bool finish_wait();
  bool finish_observation();
  bool finish_step();
  bool enter(const Passage& passage);
  void count_repeat(const Passage& passage);
  bool secluded(int excerpt);
  const Precedent* precedent_for(int excerpt, Picoseconds lead) const;
  bool skip_repeats(const Passage& passage);
  /// Holds the clock back until the launch queue has room. Returns false if that time is not known yet.
  bool wait_for_room();
  void sleep_until(Picoseconds time);

  World& world_;
  Device& device_;
  SteadyState& steady_state_;
  int rank_class_;
  std::span<const Passage> passages_;
  LateTransfer late_;

  Picoseconds clock_ = 0;
  Picoseconds wakes_at_ = 0;
  std::size_t next_passage_ = 0;
  int next_repeat_ = 0;
  const Passage* current_ = nullptr;
  std::span<const Instruction> to_issue_;
  const Instruction* waiting_in_ = nullptr;

  std::int64_t launches_ = 0;
  Fifo<std::int64_t> fence_launches_;  ///< How many launches came before each fence.

  std::vector<ExcerptHistory> histories_;
  std::optional<Observation> observation_;
};

}  // namespace stepcast::engine
