#include "tests/executor/support/exact_inputs.hpp"

#include <algorithm>

#include "executor/run/gradients.hpp"
#include "executor/step/fingerprint.hpp"

namespace stepcast::testing {

using namespace executor;

float test_weight(const std::string& name, std::int64_t position) {
  return static_cast<float>((position * 37 + static_cast<std::int64_t>(hash_of(name) % 251)) % 251 - 125) / 128;
}

std::vector<float> test_gradient(const Plan& plan, int step, int rank, int tensor_index) {
  const Tensor& tensor = plan.stage_of(plan.program_of(rank)).tensors[tensor_index];
  const Share share = share_of(plan, rank, tensor_index);
  const std::int64_t salt =
      static_cast<int>(hash_of(share.name) % 61) + 29 * gradient_source(plan, tensor, rank) + 53 * step;
  std::vector<float> values(tensor.elements);
  for (std::int64_t at = share.offset; float& value : values) {
    value = static_cast<float>((3 * at * at + 13 * at + salt) % 61 - 20) / 256;
    ++at;
  }
  return values;
}

ReferenceInputs test_inputs(const Plan& plan) {
  const auto start = [](executor::Field field, const Share& share, std::span<float> values) {
    if (field != executor::Field::param) return;
    for (std::int64_t at = share.offset; float& value : values) value = test_weight(share.name, at++);
  };
  const auto gradient = [&plan](std::int64_t step, int rank, int tensor, std::span<float> values) {
    std::ranges::copy(test_gradient(plan, static_cast<int>(step), rank, tensor), values.begin());
  };
  return {start, gradient};
}

}  // namespace stepcast::testing
