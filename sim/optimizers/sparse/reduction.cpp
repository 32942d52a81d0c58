#include "sim/optimizers/sparse/sparse.hpp"

#include <cmath>

namespace stepcast {
namespace {

constexpr double word_bytes = 4;

class GroupReduction {
 public:
  GroupReduction(ProgramBuilder& builder, const SparseLayout& layout, const ProcessGroup& ranks, const SparseStep& step,
                 int group)
      : builder_(builder),
        layout_(layout),
        scheme_(layout.scheme()),
        ranks_(ranks),
        step_(step),
        action_{.group = group, .density = step.density, .exact = step.exact},
        counts_(expected_counts(layout, action_)),
        output_(layout.part_of(layout.output, group)),
        on_host_(builder.job().training.software == Software::ok_topk) {}

  void issue() {
    const std::int64_t width = builder_.width_of(layout_.gradients.buffer);
    if (on_host_) builder_.upstream_kernel(label("merge"), MemoryPass{2 * width * output_.elements});
    if (step_.dense) return reduce_densely(width);
    run("select", SparseTask::select);
    if (scheme_.pattern == SparsePattern::tree) {
      reduce_by_tree();
    } else if (scheme_.pattern == SparsePattern::regions) {
      reduce_by_regions();
    } else {
      gather_selections();
    }
    run("clear", SparseTask::clear);
    if (layout_.options.diagnostics) compare_with_dense();
  }

 private:
  Label label(std::string_view name, Purpose purpose = Purpose::optimizer) const {
    return {name, ranks_.stream, action_.group, purpose};
  }

  void run(std::string_view phase, SparseTask task, int round = 0) {
    SparseAction action = action_;
    action.task = task;
    action.round = round;
    builder_.kernel(label(phase), sparse_work(layout_, action, counts_, builder_.job().training), action);
  }

  void call(std::string_view phase, const Collective& collective) {
    builder_.collective(label(phase, Purpose::gradient_sync), collective);
  }

  // Upstream's MPI works on host memory, in a thread of its own.

  void stage(double words) {
    if (on_host_) builder_.upstream_kernel(label("staging"), staging_work(word_bytes * words));
  }

  /// The latency of a barrier, or of the message that carries the indices apart from the values.
  void extra_message(std::string_view phase, CollectiveOp op) {
    if (!on_host_) return;
    builder_.operations().push_back({.body = Collective{op, ranks_.communicator, DType::int32, layout_.ranks},
                                     .name = phase,
                                     .purpose = Purpose::gradient_sync,
                                     .stream = ranks_.stream,
                                     .index = action_.group});
  }

  void read_sizes(SparseTask task) {
    run("counts", task);
    if (!on_host_) builder_.host_wait(label("read the counts"));
  }

  /// `entries` is one rank's part of an all-gather, or all that it has for an all-to-all.
  Collective sized_at_run_time(CollectiveOp op, Range input, Range output, Range parts, Load entries) const {
    const double words = entry_words * (op == CollectiveOp::all_gather ? layout_.ranks : 1);
    return {.op = op,
            .communicator = ranks_.communicator,
            .elements = output.elements,
            .input = input,
            .output = output,
            .count = {std::llround(words * entries.busiest), parts, std::llround(words * entries.mean)}};
  }

  void reduce_densely(std::int64_t width) {
    const Partition& partition = builder_.program().partitions.front();
    builder_.kernel(label("divide"), MemoryPass{(width + 4) * output_.elements},
                    Flatten{.extent = partition.layout.pieces[action_.group],
                            .to = partition.reduced,
                            .scale = 1.0F / static_cast<float>(layout_.ranks)});
    stage(static_cast<double>(output_.elements));
    if (layout_.ranks > 1) call("all-reduce", ranks_.all_reduce(output_));
    extra_message("barrier", CollectiveOp::all_reduce);
    stage(static_cast<double>(output_.elements));
  }

  void gather_selections() {
    stage(entry_words * counts_.selected);
    if (scheme_.has_runtime_counts()) {
      exchange_list_sizes();
      gather_lists(layout_.selected);
    } else {
      const std::int64_t words = entry_words * counts_.k;
      call("gather",
           ranks_.all_gather(layout_.selected.part(0, words), layout_.received.part(0, words * layout_.ranks)));
    }
    if (scheme_.sends_indices_apart) extra_message("gather", CollectiveOp::all_gather);
    build_output();
    if (scheme_.trims) run("trim", SparseTask::trim);
  }

  void exchange_list_sizes() {
    call("counts", ranks_.all_gather(layout_.own_count, layout_.counts));
    read_sizes(SparseTask::lay_out_gather);
  }

  /// Where the scheme can gather whole regions instead, the sizes leave one of the two calls empty.
  void gather_lists(Range own) {
    const bool dense = counts_.gathers_dense;
    Collective lists = sized_at_run_time(CollectiveOp::all_gather, own, layout_.received, layout_.gather_parts,
                                         dense ? Load() : counts_.gathered);
    lists.grouped_with_next = layout_.dense_parts.exists();
    call("gather", lists);
    if (!lists.grouped_with_next) return;
    Collective regions = ranks_.all_gather(output_, output_);
    const std::int64_t expected = dense ? output_.elements : 0;
    regions.count = {expected, layout_.dense_parts, expected};
    call("gather", regions);
  }

  void build_output() {
    const auto elements = static_cast<double>(output_.elements);
    const double entries = entry_words * layout_.ranks * counts_.gathered.mean;
    // The host zeroes a whole vector, adds to it and copies it over.
    stage(scheme_.adds_on_host ? 2 * elements + entries : counts_.gathers_dense ? elements : entries);
    run("sum", SparseTask::sum_lists);
  }

  void reduce_by_regions() {
    if (step_.repartitions) {
      run("regions", SparseTask::propose_regions);
      call("regions", ranks_.all_reduce(layout_.proposals));
      run("regions", SparseTask::adopt_regions);
    }
    scatter_selections();
    run("sum", SparseTask::sum_region);
    // The host looks for the survivors in a copy of the region.
    stage(2 * static_cast<double>(output_.elements) / layout_.ranks);
    exchange_list_sizes();
    const bool balances = layout_.balanced.exists() && !step_.exact;
    if (balances) {
      call("balance", sized_at_run_time(CollectiveOp::alltoall, layout_.survivors, layout_.balanced,
                                        layout_.balance_parts, counts_.moved));
    }
    gather_lists(balances ? layout_.balanced : layout_.survivors);
    build_output();
    if (scheme_.trims && step_.exact) run("trim", SparseTask::trim);
  }

  void scatter_selections() {
    run("counts", SparseTask::split);
    stage(entry_words * counts_.selected);
    call("counts", {.op = CollectiveOp::alltoall,
                    .communicator = ranks_.communicator,
                    .elements = layout_.ranks,
                    .input = layout_.sent_counts,
                    .output = layout_.counts});
    read_sizes(SparseTask::lay_out_scatter);
    call("scatter", sized_at_run_time(CollectiveOp::alltoall, layout_.selected, layout_.received, layout_.scatter_parts,
                                      counts_.scattered));
    if (scheme_.sends_indices_apart) extra_message("scatter", CollectiveOp::alltoall);
    if (!scheme_.adds_on_host) stage(entry_words * counts_.scattered.busiest);
  }

  /// The result goes back down the tree that it came up, so that each rank learns what of its own was dropped.
  void reduce_by_tree() {
    const std::int64_t k = counts_.k;
    const int rounds = layout_.tree_rounds();
    const auto words = static_cast<double>(entry_words * k);
    stage(words);
    for (int round = 0; round < rounds; ++round) {
      pass_on("tree", -(1 << round), layout_.tree_list(round, k), layout_.received.part(0, entry_words * k));
      run("sum", SparseTask::merge, round);
      extra_message("barrier", CollectiveOp::all_reduce);
    }
    for (int round = rounds - 1; round >= 0; --round) {
      if (round + 1 < rounds) run("clear", SparseTask::mark_dropped, round);
      pass_on("broadcast", 1 << round, layout_.tree_list(rounds, k), layout_.tree_list(rounds, k));
    }
    stage(words);
    run("sum", SparseTask::sum_lists);
  }

  void pass_on(std::string_view phase, int peer_step, Range from, Range to) {
    for (const bool sends : {true, false}) {
      builder_.transfer(label(phase, Purpose::gradient_sync), {.sends = sends,
                                                               .communicator = ranks_.communicator,
                                                               .peer_step = sends ? peer_step : -peer_step,
                                                               .type = DType::int32,
                                                               .elements = from.elements,
                                                               .data = sends ? from : to,
                                                               .grouped_with_next = sends,
                                                               .one_in = 2 * std::abs(peer_step)});
    }
  }

  void compare_with_dense() {
    const Collective sum = ranks_.all_reduce(layout_.reference.part(0, output_.elements));
    run("diagnostics", SparseTask::copy_gradients);
    call("diagnostics", sum);
    run("diagnostics", SparseTask::measure_gradients);
    run("diagnostics", SparseTask::copy_corrected);
    call("diagnostics", sum);
    run("diagnostics", SparseTask::measure_distance);
  }

  ProgramBuilder& builder_;
  const SparseLayout& layout_;
  const SchemeTraits& scheme_;
  const ProcessGroup& ranks_;
  const SparseStep& step_;
  SparseAction action_;
  ExpectedCounts counts_;
  Range output_;
  bool on_host_;
};

}  // namespace

void reduce_group(ProgramBuilder& builder, const SparseLayout& layout, const ProcessGroup& ranks,
                  const SparseStep& step, int group) {
  GroupReduction(builder, layout, ranks, step, group).issue();
}

}  // namespace stepcast
