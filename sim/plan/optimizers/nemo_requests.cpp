#include "sim/plan/optimizers/nemo_requests.hpp"

#include <algorithm>

#include "sim/base/units.hpp"
#include "sim/plan/optimizers/model_parallel_sync.hpp"
#include "sim/plan/optimizers/storage.hpp"

namespace stepcast {

std::vector<std::vector<int>> nemo_requests(const ProgramBuilder& builder) {
  std::vector<int> trained = trained_tensors(builder);
  if (!builder.job().model.is_transformer()) return {trained};
  sort_by_registration(builder, trained);
  const auto& tensors = builder.tensors();
  const int layers = std::max(1, std::ranges::max(tensors, {}, &Tensor::layer).layer + 1);
  const int merged = builder.job().optimizer.adam.distributed_adam_bucket_merge_size;
  const bool fp8_layers = std::ranges::any_of(tensors, &Tensor::fp8);

  std::vector<std::vector<int>> requests(ceil_div(layers, merged));
  std::vector<int> leftovers;
  for (const int index : trained) {
    const Tensor& tensor = tensors[index];
    const bool in_layer = tensor.layer >= 0 && !is_shared(tensor) && tensor.fp8 == fp8_layers;
    (in_layer ? requests[tensor.layer / merged] : leftovers).push_back(index);
  }
  requests.front().insert(requests.front().end(), leftovers.begin(), leftovers.end());
  std::ranges::reverse(requests);
  return requests;
}

}  // namespace stepcast
