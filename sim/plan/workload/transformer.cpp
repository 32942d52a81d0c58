#include <algorithm>
#include <array>
#include <optional>

#include "sim/base/errors.hpp"
#include "sim/base/units.hpp"
#include "sim/model/activations.hpp"
#include "sim/model/chunks.hpp"
#include "sim/plan/workload/block_library.hpp"
#include "sim/plan/workload/stages.hpp"

namespace stepcast {
namespace {

constexpr std::int64_t max_calls = 8'000'000;

/// Turns one stage's passes and exchanges into calls.
class StageScheduler {
 public:
  StageScheduler(const Job& job, BlockLibrary& blocks, Stage& stage, int index)
      : job_(job), blocks_(blocks), stage_(stage), chunks_(chunks_of(job, index)) {
    int layers = 0;
    for (const Chunk& chunk : chunks_) {
      layers_before_.push_back(layers);
      layers += chunk.layers;
    }
    const auto first = std::ranges::find(stage.tensors, 0, &Tensor::layer);
    first_layer_tensor_ = static_cast<int>(first - stage.tensors.begin());
  }

  void operator()(const ChunkPass& pass) {
    await(pass.backward);
    pass_ = pass;
    const int begin = call_count();
    if (pass.backward) {
      add_backward(chunks_[pass.chunk]);
    } else {
      add_forward(chunks_[pass.chunk]);
    }
    stage_.passes.push_back({pass.backward, pass.chunk, pass.micro_batch, begin, call_count()});
  }

  void operator()(const Exchange& exchange) {
    await(exchange.moves_gradients());
    add_traffic(blocks_.exchange(exchange));
    if (job_.parallel.p2p_overlap) under_way(exchange.moves_gradients()) = exchange;
  }

  void finish() {
    if (chunks_.back().has_head && job_.parallel.defer_embedding_wgrad) {
      for (int micro_batch = 0; micro_batch < job_.micro_batches(); ++micro_batch) {
        pass_ = {.backward = true, .micro_batch = micro_batch};
        add(BlockKind::deferred_head_gradient, 0);
      }
    }
    await(false);
    await(true);
  }

 private:
  int call_count() const { return static_cast<int>(stage_.schedule.size()); }
  int embedding_tensor() const { return static_cast<int>(stage_.tensors.size()) - blocks_.embedding_tensor_count(); }
  std::optional<Exchange>& under_way(bool gradients) { return under_way_[gradients ? 1 : 0]; }

  void await(bool gradients) {
    std::optional<Exchange>& exchange = under_way(gradients);
    if (exchange) add_traffic(blocks_.arrival(*exchange));
    exchange.reset();
  }

  void add_traffic(Call call) {
    call.micro_batch = pass_.micro_batch;
    stage_.schedule.push_back(call);
  }

  Call& add(BlockKind kind, int first_tensor) {
    if (std::int64_t{call_count()} * job_.parallel.pp > max_calls) {
      throw InputError("the passes of a step pass the limit of " + format_count(max_calls) +
                       " runs of layers; lower batch.global");
    }
    Call& call = stage_.schedule.emplace_back(blocks_.call(kind, pass_.micro_batch));
    call.first_tensor = first_tensor;
    call.first_use = !pass_.backward && pass_.micro_batch == 0;
    call.final_gradients = pass_.backward && pass_.micro_batch + 1 == job_.micro_batches();
    return call;
  }

  /// Calls the block for the chunk's layers from `begin` up to `end`, in the order that its kind runs in.
  void add_layers(BlockKind kind, int begin, int end) {
    if (begin == end) return;
    const bool ascends = kind == BlockKind::layer_forward || kind == BlockKind::layer_recompute;
    const int step = blocks_.layer_tensor_count();
    const int layer = layers_before_[pass_.chunk] + (ascends ? begin : end - 1);
    Call& call = add(kind, first_layer_tensor_ - layer * step);
    call.repeat = end - begin;
    call.tensor_step = ascends ? -step : step;
  }

  void add_forward(const Chunk& chunk) {
    if (chunk.has_embedding) add(BlockKind::embedding_forward, embedding_tensor());
    add_layers(BlockKind::layer_forward, 0, chunk.layers);
    if (chunk.has_head) add(BlockKind::head_forward, 0);
  }

  void add_backward(const Chunk& chunk) {
    if (chunk.has_head) add(BlockKind::head_backward, 0);
    const int recomputed = recomputed_layers(job_, chunk);
    add_layers(BlockKind::layer_backward, recomputed, chunk.layers);
    const int together = layers_per_checkpoint(job_);
    if (together == 1) {
      add_layers(BlockKind::layer_recompute_and_backward, 0, recomputed);
    } else {
      for (int end = recomputed; end > 0;) {
        const int begin = (end - 1) / together * together;
        add_layers(BlockKind::layer_recompute, begin, end);
        add_layers(BlockKind::layer_backward, begin, end);
        end = begin;
      }
    }
    if (chunk.has_embedding) add(BlockKind::embedding_backward, embedding_tensor());
  }

  const Job& job_;
  BlockLibrary& blocks_;
  Stage& stage_;
  std::vector<Chunk> chunks_;
  std::vector<int> layers_before_;  ///< For each chunk, the stage's layers in earlier chunks.
  int first_layer_tensor_ = 0;
  ChunkPass pass_;
  std::array<std::optional<Exchange>, 2> under_way_;
};

}  // namespace

void schedule_transformer(const Job& job, Workload& workload) {
  const Pipeline pipeline{.stages = job.parallel.pp,
                          .chunks = job.parallel.vpp,
                          .micro_batches = static_cast<int>(job.micro_batches()),
                          .overlapped_sends = job.parallel.p2p_overlap};
  BlockLibrary blocks(job, workload, static_cast<int>(workload.stages.back().tensors.size()));
  for (int index = 0; index < pipeline.stages; ++index) {
    Stage& stage = workload.stages[index];
    const std::vector<ScheduleStep> steps = pipeline_schedule(pipeline, index);
    StageScheduler scheduler(job, blocks, stage, index);
    for (const ScheduleStep& step : steps) std::visit(scheduler, step);
    scheduler.finish();
    stage.activation_bytes = peak_activation_bytes(job, index, steps);
  }
}

}  // namespace stepcast
