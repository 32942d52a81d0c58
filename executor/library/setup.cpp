#include "executor/library/setup.hpp"

#include <fmt/core.h>

#include "sim/formats/job_inputs.hpp"
#include "sim/job/options.hpp"

namespace stepcast::executor {
namespace {

using Type = DistributedOptimizer::Type;

void check_arguments(const Parameters& parameters, const LibraryOptions& options) {
  if (parameters.empty()) throw InputError("the optimizer has no parameters; list at least one");
  if (!(options.timeout_seconds > 0)) throw InputError("timeout_seconds must be above 0");
  if (options.loss_scale_window < 0) throw InputError("loss_scale_window must not be negative");
  for (const DistributedOptimizer::Parameter& parameter : parameters) {
    const Origin origin{fmt::format("parameter \"{}\"", parameter.name)};
    if (parameter.group < 0 || parameter.group >= std::ssize(options.groups)) {
      throw InputError(origin,
                       fmt::format("its group is {}, but there are {} groups", parameter.group, options.groups.size()));
    }
    if (parameter.weight == nullptr) throw InputError(origin, "its weight is null");
    if (parameter.gradient == nullptr && !parameter.frozen && !options.holds_tensors) {
      throw InputError(origin, "its gradient is null; give one, freeze it, or set holds_tensors");
    }
  }
}

Value tensor_list(const Parameters& parameters, const LibraryOptions& options) {
  Value::List list;
  for (const DistributedOptimizer::Parameter& parameter : parameters) {
    Value& entry = list.emplace_back(
        Value::Object{{"name", parameter.name}, {"elements", parameter.elements}, {"frozen", parameter.frozen}});
    if (const auto decay = options.groups[parameter.group].weight_decay) entry["weight_decay"] = *decay;
  }
  return list;
}

JobDraft draft_for(const Parameters& parameters, const LibraryOptions& options) {
  std::vector<std::string> files;
  if (!options.job_file.empty()) files.push_back(options.job_file);
  JobDraft draft = read_job_inputs(files, options.settings);
  JobDraft model;
  model.set("model.tensors", tensor_list(parameters, options), {"the parameters"});
  draft.merge(std::move(model));
  // The caller adds up the micro-batches, so the plan has one.
  std::erase_if(draft.entries, [](const auto& entry) { return entry.first.starts_with("batch."); });
  return draft;
}

void check_job(const Job& job, const LibraryOptions& options) {
  if (job.optimizer.kind == OptimizerKind::none) throw InputError("optimizer.kind is none; choose an optimizer");
  if (job.optimizer.kind == OptimizerKind::lamb && job.optimizer.lamb.skip_allgather) {
    throw InputError("optimizer.skip_allgather is true, but the library gathers the weights itself; switch it off");
  }
  if (job.optimizer.kind == OptimizerKind::fsdp && options.holds_tensors) {
    throw InputError("holds_tensors excludes optimizer.kind=fsdp, whose layers take turns in one buffer; unset it");
  }
}

/// Through the job's own keys, so that the same limits hold.
Hyperparameters hyperparameters_of(const DistributedOptimizer::Group& group, const Job& job) {
  Job changed{.optimizer = job.optimizer};
  if (group.lr) set_option(changed, "optimizer.lr", *group.lr);
  if (group.eps) set_option(changed, "optimizer.eps", *group.eps);
  if (group.betas)
    set_option(changed, "optimizer.betas", Value::List{Value((*group.betas)[0]), Value((*group.betas)[1])});
  changed.optimizer.hyper.bias_correction = group.bias_correction.value_or(job.optimizer.hyper.bias_correction);
  return changed.optimizer.hyper;
}

}  // namespace

LocalJob plan_for_caller(const Parameters& parameters, const LibraryOptions& options, Network& network) {
  const int ranks_per_node = ranks_on_first_host(network);
  LocalJob local;
  together(network, [&] {
    check_arguments(parameters, options);
    local = plan_locally(draft_for(parameters, options), network.size(), ranks_per_node);
    check_job(local.job, options);
    // The caller applies the scale, so only one that has asked for a moving scale is sure to read it.
    if (local.automatic_loss_scale && options.loss_scale_window == 0) {
      throw InputError(
          "fp16 rounds small gradients to zero unless the loss is scaled; set loss_scale_window (1000 is usual) or "
          "training.loss_scale, and multiply the loss by status().loss_scale");
    }
    for (const DistributedOptimizer::Group& group : options.groups) hyperparameters_of(group, local.job);
  });
  return local;
}

std::vector<OwnTensor> own_tensors_of(const Parameters& parameters, const Job& job) {
  std::vector<OwnTensor> tensors;
  for (const DistributedOptimizer::Parameter& parameter : parameters) {
    const kernels::Type type = kernel_type(parameter.type == Type::fp32   ? DType::fp32
                                           : parameter.type == Type::fp16 ? DType::fp16
                                           : parameter.type == Type::bf16 ? DType::bf16
                                                                          : job.training.model_type());
    tensors.push_back({{parameter.weight, type}, {parameter.frozen ? nullptr : parameter.gradient, type}});
  }
  return tensors;
}

RankOptions rank_options_of(const Parameters& parameters, const LibraryOptions& options, const Job& job) {
  RankOptions chosen{.loss_scale_window = options.loss_scale_window, .caller_zeroes_gradients = true};
  for (const DistributedOptimizer::Group& group : options.groups)
    chosen.groups.push_back(hyperparameters_of(group, job));
  for (const DistributedOptimizer::Parameter& parameter : parameters) chosen.group_of_tensor.push_back(parameter.group);
  if (!options.holds_tensors) chosen.own_tensors = own_tensors_of(parameters, job);
  return chosen;
}

}  // namespace stepcast::executor
