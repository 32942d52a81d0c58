#include "executor/step/rank.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "executor/step/fingerprint.hpp"

namespace stepcast::executor {
namespace {

void confirm_same_plan(const Plan& plan, const RankOptions& options, Network& network) {
  const std::vector<std::string> prints = gather(network, fmt::format("{:016x}", fingerprint(plan, options)));
  together(network, [&] {
    const auto odd = std::ranges::find_if(prints, [&](const std::string& print) { return print != prints.front(); });
    if (odd == prints.end()) return;
    throw InputError(
        fmt::format("rank {} holds another plan than rank 0; give all ranks the same files, flags and "
                    "version of stepcast",
                    odd - prints.begin()));
  });
}

/// Before the plan is asked for this rank's program, which a plan for fewer ranks would lack.
const Plan* confirmed(const Plan& plan, const RankOptions& options, Network& network) {
  confirm_same_plan(plan, options, network);
  if (plan.rank_count != network.size() && !options.rehearses) {
    throw InputError(fmt::format("the plan is for {} ranks, but {} are running", plan.rank_count, network.size()));
  }
  return &plan;
}

}  // namespace

kernels::Group group_from(const Hyperparameters& hyper) {
  const auto [beta1, beta2] = hyper.betas;
  return {.lr = static_cast<float>(hyper.lr),
          .beta1 = static_cast<float>(beta1),
          .beta2 = static_cast<float>(beta2),
          .gradient_share = static_cast<float>(hyper.grad_averaging ? 1 - beta1 : 1),
          .square_share = static_cast<float>(1 - beta2),
          .eps = static_cast<float>(hyper.eps),
          .corrects_bias = hyper.bias_correction,
          .decouples_decay = hyper.adam_w_mode,
          .always_trusts = hyper.use_nvlamb,
          .exact_beta1 = beta1,
          .exact_beta2 = beta2};
}

Rank::Rank(const Plan& whole_plan, Network& own_network, Device& own_device, RankOptions own_options)
    : plan(*confirmed(whole_plan, own_options, own_network)),
      network(own_network),
      device(own_device),
      number(network.rank()),
      program(plan.program_of(number)),
      tensors(plan.stage_of(program).tensors),
      options(std::move(own_options)),
      memory(plan, number, options.own_tensors, options.gradient_access),
      arena(device, options.allocator) {
  if (!options.allocator) together(network, [&] { memory.require_fit(device.info()); });
  together(network, [&] {
    memory.allocate(options.allocator ? options.allocator : std::bind_front(&Device::allocate, &device));
    std::vector<kernels::Group> values(group_count(), group_from(plan.hyper));
    std::ranges::transform(options.groups, values.begin(), group_from);
    groups = arena.copy_of<kernels::Group>(values);
    std::vector<kernels::TensorState> states(tensors.size());
    for (int tensor = 0; kernels::TensorState & state : states) state.group = group_of(tensor++);
    tensor_states = arena.copy_of<kernels::TensorState>(states);
    counters = arena.zeros<kernels::Counters>(1);
    write_counters({.loss_scale = static_cast<float>(plan.loss_scale)});
  });
}

kernels::Counters Rank::read_counters() const {
  kernels::Counters values;
  device.download(std::as_writable_bytes(std::span(&values, 1)), counters);
  return values;
}

void Rank::write_counters(const kernels::Counters& values) const {
  device.upload(counters, std::as_bytes(std::span(&values, 1)));
}

std::vector<kernels::TensorState> Rank::read_tensor_states() const {
  std::vector<kernels::TensorState> states(tensors.size());
  device.download(std::as_writable_bytes(std::span(states)), tensor_states);
  return states;
}

std::vector<std::int64_t> Rank::read_missed_updates() const {
  std::vector<std::int64_t> missed(tensors.size());
  std::ranges::transform(read_tensor_states(), missed.begin(), &kernels::TensorState::missed_updates);
  return missed;
}

void Rank::write_missed_updates(std::span<const std::int64_t> missed) const {
  std::vector<kernels::TensorState> states = read_tensor_states();
  for (std::size_t tensor = 0; tensor < states.size(); ++tensor) states[tensor].missed_updates = missed[tensor];
  device.upload(tensor_states, std::as_bytes(std::span(states)));
}

}  // namespace stepcast::executor
