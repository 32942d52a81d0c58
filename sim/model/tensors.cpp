#include "sim/model/tensors.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>
#include <string>

#include "sim/job/job.hpp"
#include "sim/model/chunks.hpp"
#include "sim/model/listed_work.hpp"
#include "sim/model/modules.hpp"

namespace stepcast {
namespace {

std::vector<Tensor> listed_tensors(const Job& job) {
  std::vector<Tensor> tensors;
  tensors.reserve(job.model.tensors.size());
  int registration = static_cast<int>(job.model.tensors.size());
  for (const ListedTensor& listed : job.model.tensors) {
    tensors.push_back({.name = listed.name,
                       .elements = listed.elements,
                       .weight_decay = listed.weight_decay.value_or(job.optimizer.hyper.weight_decay),
                       .frozen = listed.frozen,
                       .registration = --registration});
  }
  return tensors;
}

double listed_flops(const Model& model) {
  double flops = 0;
  for (const ListedTensor& tensor : model.tensors) {
    for (const ListedKernel& kernel : tensor.forward) flops += model_flops_of(kernel);
    for (const ListedKernel& kernel : tensor.backward) flops += model_flops_of(kernel);
  }
  return flops;
}

std::int64_t total_elements(const std::vector<ModuleTensor>& tensors) {
  std::int64_t total = 0;
  for (const ModuleTensor& entry : tensors) total += entry.tensor.elements;
  return total;
}

}  // namespace

std::vector<Tensor> stage_tensors(const Job& job, int stage) {
  if (!job.model.is_transformer()) return listed_tensors(job);

  // Built in forward order, and then turned round.
  std::vector<Tensor> tensors;
  const auto append = [&](const std::vector<ModuleTensor>& group, const std::string& prefix, int layer, int chunk) {
    const int registered = static_cast<int>(tensors.size());
    for (const ModuleTensor& entry : std::views::reverse(group)) {
      Tensor& tensor = tensors.emplace_back(entry.tensor);
      tensor.name.insert(0, prefix);
      tensor.layer = layer;
      tensor.chunk = chunk;
      tensor.registration += registered;
    }
  };
  const std::vector<ModuleTensor> layer = layer_tensors(job);
  int local_layer = 0;
  int index = 0;
  for (const Chunk& chunk : chunks_of(job, stage)) {
    if (chunk.has_embedding) append(embedding_tensors(job), "", -1, index);
    for (int i = 0; i < chunk.layers; ++i) {
      append(layer, fmt::format("layers.{}.", chunk.first_layer + i), local_layer++, index);
    }
    if (chunk.has_head) append(head_tensors(job), "", -1, index);
    ++index;
  }
  std::ranges::reverse(tensors);
  if (job.parallel.defer_embedding_wgrad && !tensors.empty() && tensors.front().role == TensorRole::output_layer) {
    std::ranges::rotate(tensors, tensors.begin() + 1);
  }
  return tensors;
}

std::int64_t parameter_count(const Job& job) {
  if (!job.model.is_transformer()) {
    std::int64_t total = 0;
    for (const ListedTensor& tensor : job.model.tensors) total += tensor.elements;
    return total;
  }
  Job unsplit;
  unsplit.model = job.model;
  unsplit.model.vocab = static_cast<int>(padded_vocab(job));
  unsplit.model.vocab_multiple = 1;
  return total_elements(embedding_tensors(unsplit)) + job.model.layers * total_elements(layer_tensors(unsplit)) +
         total_elements(head_tensors(unsplit));
}

double model_flops_per_step(const Job& job) {
  const Model& model = job.model;
  if (!model.is_transformer()) return listed_flops(model) * static_cast<double>(job.batch.global) / job.batch.micro;
  const double seq = model.seq;
  const double hidden = model.hidden;
  const double projections = 4 * seq * hidden * model.head_dim * (model.heads + model.kv_heads);
  const double attention = 4 * seq * seq * model.heads * model.head_dim;
  const double mlp = (model.gated_mlp ? 6 : 4) * seq * hidden * model.ffn * (model.experts > 0 ? model.topk : 1);
  const double logits = 2 * seq * model.scored_fraction * hidden * static_cast<double>(padded_vocab(job));
  return 3 * static_cast<double>(job.batch.global) * (model.layers * (projections + attention + mlp) + logits);
}

}  // namespace stepcast
