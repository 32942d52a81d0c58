#pragma once

#include <array>
#include <string_view>

namespace stepcast {

/// The part of the step that an operation serves.
enum class Purpose {
  forward,
  backward,
  recompute,
  optimizer,
  gradient_sync,
  weight_gather,
  tensor_parallel,
  pipeline,
  context_parallel,
  expert_parallel,
  loss,
};

constexpr std::string_view name_of(Purpose purpose) {
  constexpr std::array names{"forward",       "backward",        "recompute", "optimizer",        "gradient_sync",
                             "weight_gather", "tensor_parallel", "pipeline",  "context_parallel", "expert_parallel",
                             "loss"};
  return names[static_cast<int>(purpose)];
}

}  // namespace stepcast
