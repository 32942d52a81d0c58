#pragma once

#include <array>
#include <optional>

#include "sim/model/part.hpp"
#include "sim/plan/workload.hpp"

namespace stepcast {

/// The stream on which a group's traffic runs beside the main stream's work.
struct SideStream {
  StreamId stream = main_stream;
  EventId forked = 0;
  EventId finished = 0;
};

/// Adds each group's communicator and stream to a workload when it is first used. Ranks are in Megatron's order:
/// tensor, context, data (experts fastest), pipeline.
class Groups {
 public:
  Groups(const Job& job, Workload& workload) : job_(job), workload_(workload) {}

  GroupShape shape(Group group) const;
  static Purpose purpose(Group group);
  CommunicatorId communicator(Group group);
  SideStream side_stream(Group group);

  static constexpr int count = static_cast<int>(Group::pipeline_gradients) + 1;

 private:
  const Job& job_;
  Workload& workload_;
  std::array<std::optional<CommunicatorId>, count> communicators_;
  std::array<std::optional<SideStream>, count> side_streams_;
};

}  // namespace stepcast
