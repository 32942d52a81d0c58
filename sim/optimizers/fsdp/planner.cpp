#include <array>
#include <optional>
#include <utility>

#include "sim/optimizers/fsdp/fsdp.hpp"
#include "sim/plan/builder/steps.hpp"
#include "sim/plan/builder/storage.hpp"

namespace stepcast {
namespace {

constexpr int scalar_launches = 4;

class FsdpKernels final : public TorchKernels {
 public:
  using TorchKernels::TorchKernels;

  /// PyTorch concatenates, converts and divides in separate passes.
  void flatten(const Label& label, const Flatten& action, std::int64_t bytes) override {
    const bool converts = builder.width_of(action.to.buffer) != bytes_of(builder.job().training.model_type());
    builder.kernel(label, MemoryPass{(converts ? 3 : 2) * bytes, 3}, action);
  }
};

/// PyTorch's FSDP: entering a unit waits for its weights and prefetches the next unit's, and a unit's last gradient
/// starts its reduction. Both share one communicator, and every micro-batch reduces.
class FsdpPlanner {
 public:
  explicit FsdpPlanner(ProgramBuilder& builder)
      : builder_(builder),
        layout_(lay_out_fsdp(builder)),
        sharded_(builder.program().partitions.front()),
        owners_(builder.group("sharded", sharded_.layout.owners)),
        states_(layout_.units.size()),
        reduction_slots_(
            builder.allocate({"reduction buffers", MemoryItem::sync_buffers,
                              builder.job().optimizer.as<FsdpOptions>().grad_sync_dtype, 2 * layout_.largest_unit})) {
    const GroupShape copies{builder.workload().replicas.size / owners_.shape.size,
                            owners_.shape.size * owners_.shape.stride};
    if (copies.size > 1) copies_ = builder.group("replicated", copies);
    builder.program().reduces_every_micro_batch = true;
    builder.choose_kernels<FsdpKernels>();
  }

  void plan() {
    if (layout_.replicated) {
      const Range all = replicated_gradients();
      builder_.kernel({"zero gradients"}, MemoryPass{4 * all.elements}, Fill{all});
    }
    issue_schedule(builder_, {.before_weight = [&](int tensor) { enter(layout_.unit_of[tensor]); },
                              .after_gradient = [&](int tensor) { gradient_ready(layout_.unit_of[tensor]); },
                              .before_pass = [&](const Pass& pass) { begin(pass); },
                              .every_micro_batch = true});
    for (int unit = 0; unit < std::ssize(states_); ++unit) finish_gather(unit);
    for (const std::optional<EventId> reduced : slot_reduced_) {
      if (reduced) builder_.wait(main_stream, *reduced);
    }
    if (layout_.replicated) reduce_replicated();

    const Range control = allocate_update_control(builder_);
    builder_.upstream_host_work(HostTask::optimizer_step);
    const Range squares = sum_gradient_squares(builder_, main_stream, owners_);
    begin_update(builder_, {.squares = squares, .control = control}, scalar_launches);
    for (int index = 0; const Partition& partition : builder_.program().partitions) {
      builder_.kernels().adam({"Adam"}, {index++, partition.layout.whole(), control});
    }
  }

 private:
  struct UnitState {
    bool gathered = false;
    std::optional<EventId> pending;
    int gradients = 0;
    bool reduced_before = false;
  };

  int first_layer() const { return layout_.has_root ? 1 : 0; }
  float mean_factor() const { return 1.0F / static_cast<float>(builder_.workload().replicas.size); }

  void begin(const Pass& pass) {
    backward_ = pass.backward;
    current_ = -1;
    for (int unit = 0; unit < std::ssize(states_); ++unit) {
      if (!backward_ || !layout_.units[unit].resident) states_[unit].gathered = false;
    }
    if (!backward_ && layout_.has_root) start_gather(0);
    start_gather(backward_ ? static_cast<int>(states_.size()) - 1 : first_layer());
  }

  void enter(int unit) {
    if (unit < 0) return;
    start_gather(unit);
    finish_gather(unit);
    if (unit < first_layer() || std::exchange(current_, unit) == unit) return;
    builder_.upstream_host_work(HostTask::visit_bucket);
    start_gather(backward_ ? unit - 1 : unit + 1);
  }

  void start_gather(int index) {
    if (index < 0 || index >= std::ssize(states_) || std::exchange(states_[index].gathered, true)) return;
    const FsdpUnit& unit = layout_.units[index];
    states_[index].pending =
        builder_.launch(owners_, main_stream, {.name = "weights", .index = index, .purpose = Purpose::weight_gather},
                        owners_.all_gather(shard_of(sharded_.outgoing, unit.extent, owners_.shape),
                                           span_of(unit.weights, unit.extent)));
  }

  void finish_gather(int unit) {
    if (const auto pending = std::exchange(states_[unit].pending, std::nullopt)) builder_.wait(main_stream, *pending);
  }

  void gradient_ready(int index) {
    if (index < 0 || ++states_[index].gradients < layout_.units[index].tensor_count) return;
    states_[index].gradients = 0;
    const Extent extent = layout_.units[index].extent;
    const int slot = reductions_++ % 2;
    if (slot_reduced_[slot]) builder_.wait(main_stream, *slot_reduced_[slot]);
    const View view{reduction_slots_.buffer, Order::flat, slot * layout_.largest_unit - extent.begin};
    const std::int64_t width = builder_.width_of(view.buffer);
    builder_.upstream_host_work(HostTask::visit_bucket);
    builder_.kernels().flatten({"flatten", main_stream, index}, {0, extent, view, mean_factor()},
                               extent.size() * (bytes_of(builder_.job().training.model_type()) + width));

    const Label label{.name = "gradients", .index = index, .purpose = Purpose::gradient_sync};
    const Range shard = shard_of(view, extent, owners_.shape);
    EventId done = builder_.launch(owners_, main_stream, label, owners_.reduce_scatter(span_of(view, extent), shard));
    if (copies_) done = builder_.launch(*copies_, owners_.stream, label, copies_->all_reduce(shard));
    const StreamId stream = builder_.stream("after backward");
    const bool adds = std::exchange(states_[index].reduced_before, true);
    builder_.wait(stream, done);
    builder_.kernel({"accumulate", stream, index}, MemoryPass{shard.elements * (width + (adds ? 8 : 4))},
                    Copy{shard, shard_of(sharded_.reduced, extent, owners_.shape), adds});
    slot_reduced_[slot] = builder_.record(stream);
  }

  Range replicated_gradients() const {
    const Partition& partition = builder_.program().partitions[*layout_.replicated];
    return span_of(partition.reduced, partition.layout.whole());
  }

  void reduce_replicated() {
    sum_shared_gradients(builder_);
    if (owners_.shape.size == 1) return;
    const Collective call = owners_.all_reduce(replicated_gradients(), Reduction::average);
    builder_.wait(main_stream,
                  builder_.launch(owners_, main_stream,
                                  {.name = "replicated gradients", .purpose = Purpose::gradient_sync}, call));
  }

  ProgramBuilder& builder_;
  FsdpLayout layout_;
  const Partition& sharded_;
  ProcessGroup owners_;
  std::optional<ProcessGroup> copies_;
  std::vector<UnitState> states_;
  Range reduction_slots_;
  std::array<std::optional<EventId>, 2> slot_reduced_;
  int reductions_ = 0;
  int current_ = -1;  ///< The layer's unit that the pass is in.
  bool backward_ = false;
};

}  // namespace

void plan_fsdp(ProgramBuilder& builder) { FsdpPlanner(builder).plan(); }

}  // namespace stepcast
