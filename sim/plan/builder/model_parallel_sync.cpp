#include "sim/plan/builder/model_parallel_sync.hpp"

#include <algorithm>

#include "sim/plan/builder/storage.hpp"

namespace stepcast {
namespace {

/// The workload's first communicator of that shape, or a new one.
ProcessGroup model_group(ProgramBuilder& builder, const std::string& name, GroupShape shape) {
  const auto& known = builder.workload().communicators;
  const auto found = std::ranges::find(known, shape, &Communicator::shape);
  return {builder.communicator(found == known.end() ? name : found->name, shape), main_stream, shape};
}

void sum_sequence_parallel(ProgramBuilder& builder, const std::vector<int>& tensors) {
  Program& program = builder.program();
  std::int64_t elements = 0;
  DType type = builder.type_of(program.storage[tensors.front()].gradient.buffer);
  for (const int tensor : tensors) {
    elements += builder.tensors()[tensor].elements;
    if (builder.type_of(program.storage[tensor].gradient.buffer) == DType::fp32) type = DType::fp32;
  }
  const Range packed = builder.allocate({"sequence-parallel gradients", MemoryItem::sync_buffers, type, elements});
  const auto list = static_cast<int>(program.tensor_lists.size());
  program.tensor_lists.push_back(tensors);
  const std::int64_t bytes = 2 * elements * bytes_of(type);
  builder.kernel({"pack sequence-parallel gradients"}, MemoryPass{bytes}, PackGradients{list, packed});
  builder.collective({.name = "sequence-parallel gradients", .purpose = Purpose::gradient_sync},
                     model_group(builder, "tensor parallel", {builder.job().parallel.tp, 1}).all_reduce(packed));
  const int copies = builder.launches(static_cast<int>(tensors.size()));
  builder.kernel({"unpack sequence-parallel gradients"}, MemoryPass{bytes, copies}, PackGradients{list, packed, true});
}

void sum_tied_embedding(ProgramBuilder& builder, int tensor) {
  const GroupShape ends{2, builder.workload().stages.back().first_rank};
  const ProcessGroup group{builder.communicator("tied embedding", ends), main_stream, ends};
  builder.collective({.name = "tied embedding gradient", .purpose = Purpose::gradient_sync},
                     group.all_reduce(builder.program().storage[tensor].gradient));
}

}  // namespace

void sum_shared_gradients(ProgramBuilder& builder) {
  if (!builder.model_parallel()) return;
  const std::vector<int> trained = trained_tensors(builder);
  std::vector<int> sequence_parallel;
  for (const int tensor : trained) {
    if (builder.tensors()[tensor].sequence_parallel) sequence_parallel.push_back(tensor);
  }
  if (!sequence_parallel.empty()) sum_sequence_parallel(builder, sequence_parallel);
  for (const int tensor : trained) {
    if (builder.tensors()[tensor].tied_across_stages) sum_tied_embedding(builder, tensor);
  }
}

void sum_over_model_ranks(ProgramBuilder& builder, Range squares) {
  const Parallel& parallel = builder.job().parallel;
  for (const auto& [name, shape] : {std::pair{"tensor parallel", GroupShape{parallel.tp, 1}},
                                    {"pipeline", {parallel.pp, builder.stage().rank_count}}}) {
    if (shape.size > 1) builder.collective({"gradient norm"}, model_group(builder, name, shape).all_reduce(squares));
  }
}

void sum_over_tensor_ranks(ProgramBuilder& builder, StreamId stream, const Label& label, Range values) {
  if (builder.job().parallel.tp == 1) return;
  const ProcessGroup group = model_group(builder, "tensor parallel", {builder.job().parallel.tp, 1});
  builder.wait(stream, builder.launch(group, stream, label, group.all_reduce(values)));
}

void send_loss_to_first_stage(ProgramBuilder& builder) {
  const int stages = builder.job().parallel.pp;
  const int stage = builder.program().stage;
  if (stages == 1 || (stage != 0 && stage != stages - 1)) return;
  const ProcessGroup pipeline = model_group(builder, "pipeline", {stages, builder.stage().rank_count});
  builder.transfer(
      {.name = "loss", .purpose = Purpose::loss},
      {.sends = stage != 0, .communicator = pipeline.communicator, .peer_step = stage == 0 ? -1 : 1, .elements = 1});
}

}  // namespace stepcast
