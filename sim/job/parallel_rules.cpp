#include <algorithm>

#include "sim/job/listed_model.hpp"
#include "sim/job/options.hpp"
#include "sim/job/rules.hpp"

namespace stepcast::rules {
namespace {

constexpr double max_parameters = 1e14;
constexpr double max_micro_batch_elements = 1e14;
constexpr std::int64_t max_micro_batches = 1 << 20;

Verdict check_world(const Job& job) {
  const Parallel& split = job.parallel;
  const std::int64_t per_replica = std::int64_t{split.tp} * split.cp * split.pp;
  const int gpus = job.cluster.gpus;
  if (per_replica > max_ranks || gpus % per_replica != 0) {
    return broken({"cluster.gpus", "parallel.tp", "parallel.pp", "parallel.cp"},
                  "cluster.gpus is {}, but it must be a multiple of parallel.tp x cp x pp = {} x {} x {}; use {} GPUs, "
                  "or change one of those",
                  gpus, split.tp, split.cp, split.pp, (gpus / per_replica + 1) * per_replica);
  }
  for (const Straggler& straggler : job.cluster.stragglers) {
    if (gpus == 0 || straggler.rank < gpus) continue;
    return broken({"cluster.stragglers"}, "cluster.stragglers names rank {}; use one from 0 to {}", straggler.rank,
                  gpus - 1);
  }
  return {};
}

Verdict check_tensor_list(const Parallel& split) {
  for (const auto& [key, degree] : {std::pair{"parallel.tp", split.tp},
                                    {"parallel.pp", split.pp},
                                    {"parallel.vpp", split.vpp},
                                    {"parallel.cp", split.cp},
                                    {"parallel.ep", split.ep}}) {
    if (degree == 1) continue;
    return broken({key}, "{} is {}, but a model.tensors list cannot be split; set it to 1, and list one rank's tensors",
                  key, degree);
  }
  return {};
}

/// From 0.16, Megatron-core lets several ranks share a key-value head: they gather the projection's output.
bool can_share_kv_heads(const Job& job) {
  const Model& model = job.model;
  const int tp = job.parallel.tp;
  return job.training.release.value_or(Release::megatron_lm_0_21) == Release::megatron_lm_0_21 &&
         tp % model.kv_heads == 0 && std::int64_t{model.heads + 2 * model.kv_heads} * model.head_dim % tp == 0;
}

Verdict check_tensor_split(const Job& job) {
  const Model& model = job.model;
  const Parallel& split = job.parallel;
  for (const auto& [key, size] : {std::pair{"model.heads", model.heads},
                                  {"model.kv_heads", can_share_kv_heads(job) ? split.tp : model.kv_heads},
                                  {"model.ffn", model.ffn}}) {
    if (size % split.tp == 0) continue;
    return broken({"parallel.tp"}, "parallel.tp is {}, but it must divide {} ({}); use {}", split.tp, key, size,
                  nearest_divisors(size, split.tp));
  }
  if (split.cp > 1 && model.seq % (2 * split.cp) != 0) {
    return broken({"parallel.cp"}, "parallel.cp is {}, but twice that must divide model.seq ({}); change either",
                  split.cp, model.seq);
  }
  if (split.sequence_parallel && model.seq / split.cp % split.tp != 0) {
    return broken({"parallel.sequence_parallel"},
                  "parallel.sequence_parallel needs parallel.tp ({}) to divide model.seq / parallel.cp ({}); change "
                  "one of them, or switch it off",
                  split.tp, model.seq / split.cp);
  }
  if (split.sequence_parallel && split.tp == 1) {
    return broken({"parallel.sequence_parallel"}, "parallel.sequence_parallel needs tp above 1; switch it off");
  }
  if (split.tp_overlap && !split.sequence_parallel) {
    return broken({"parallel.tp_overlap"}, "parallel.tp_overlap needs sequence_parallel; switch that on");
  }
  return {};
}

Verdict check_pipeline(const Job& job) {
  const Parallel& split = job.parallel;
  const int layers = job.model.layers;
  const int chunks = split.pp * split.vpp;
  if (split.vpp > 1 && split.pp == 1) {
    return broken({"parallel.vpp"}, "parallel.vpp is {}, but interleaving needs parallel.pp above 1; set vpp to 1",
                  split.vpp);
  }
  if (layers % chunks != 0 && (layers + 2) % chunks != 0) {
    return broken({split.vpp > 1 ? "parallel.vpp" : "parallel.pp"},
                  "parallel.pp x vpp is {} x {}, but it must divide model.layers ({}), or that plus 2 for the "
                  "embedding and the loss; make the product {}",
                  split.pp, split.vpp, layers, nearest_divisors(layers, chunks));
  }
  if (split.vpp > 1 && job.training.precision == Precision::fp32) {
    return broken({"parallel.vpp"}, "parallel.vpp above 1 needs 16-bit weights (O2); set training.precision=bf16");
  }
  if (split.p2p_overlap && split.vpp == 1) {
    return broken({"parallel.p2p_overlap"},
                  "parallel.p2p_overlap needs interleaving; set parallel.vpp above 1, or switch it off");
  }
  if (split.defer_embedding_wgrad && split.pp == 1) {
    return broken({"parallel.defer_embedding_wgrad"},
                  "parallel.defer_embedding_wgrad needs parallel.pp above 1; switch it off");
  }
  return {};
}

Verdict check_experts(const Job& job) {
  const Parallel& split = job.parallel;
  const int experts = job.model.experts;
  if (experts > 0 && split.tp > 1 && !split.sequence_parallel) {
    return broken({"parallel.tp"},
                  "a model with experts and parallel.tp above 1 needs sequence parallelism; set "
                  "parallel.sequence_parallel=true");
  }
  if (split.ep == 1) return {};
  if (experts == 0) return broken({"parallel.ep"}, "parallel.ep is {}, but model.experts is 0; set ep to 1", split.ep);
  if (experts % split.ep != 0) {
    return broken({"parallel.ep"}, "parallel.ep is {}, but it must divide model.experts ({}); use {}", split.ep,
                  experts, nearest_divisors(experts, split.ep));
  }
  if (job.data_parallel_size() % split.ep != 0) {
    return broken({"parallel.ep"},
                  "parallel.ep is {}, but it must divide the data-parallel size ({}); change it or cluster.gpus",
                  split.ep, job.data_parallel_size());
  }
  if (job.training.model_type() != DType::bf16) {
    return broken({"training.precision", "parallel.ep"},
                  "training.precision is {}, but parallel.ep above 1 needs bf16 weights; use bf16 or fp8",
                  name_of(job.training.precision));
  }
  return {};
}

/// `size` is the global batch or a step of its ramp, and `key` is what holds it.
Verdict check_batch_size(const Job& job, const char* key, std::string_view label, std::int64_t size) {
  const int stages = job.parallel.vpp > 1 ? job.parallel.pp : 1;
  const std::int64_t unit = std::int64_t{job.batch.micro} * job.data_parallel_size() * stages;
  if (size % unit == 0) return {};
  const std::int64_t below = size / unit * unit;
  return broken({key, "parallel.vpp"},
                "{} is {}, but it must be a multiple of batch.micro ({}) x the data-parallel size ({}){}; use {}{}",
                label, size, job.batch.micro, job.data_parallel_size(),
                stages > 1 ? fmt::format(" x parallel.pp ({}), as interleaving demands", stages) : "",
                below > 0 ? fmt::format("{} or ", below) : "", below + unit);
}

Verdict check_rampup(const Job& job, const RampUp& ramp) {
  const std::int64_t growth = job.batch.global - ramp.start;
  if (growth < 0 || growth % ramp.increment != 0) {
    return broken({"batch.rampup"},
                  "batch.rampup cannot reach batch.global ({}) from {} in steps of {}; change its start or increment",
                  job.batch.global, ramp.start, ramp.increment);
  }
  if (auto violation = check_batch_size(job, "batch.rampup", "batch.rampup.start", ramp.start)) return violation;
  return growth == 0 ? Verdict{} : check_batch_size(job, "batch.rampup", "batch.rampup.increment", ramp.increment);
}

/// Keeps every later product of sizes within 64 bits.
Verdict check_scale(const Job& job) {
  const Model& model = job.model;
  const double attention = 4.0 * model.heads * model.head_dim;
  const double parameters = (attention + 3.0 * model.ffn * std::max(model.experts, 1)) * model.hidden * model.layers;
  if (parameters > max_parameters) {
    return broken({"model.hidden"}, "the model has about {:.1e} parameters, above the limit of {:.0e}; check its sizes",
                  parameters, max_parameters);
  }
  const double scores = job.training.flash_attention ? 0 : 1.0 * model.heads * model.seq;
  const double widest =
      std::max({attention, scores, 2.0 * model.ffn * model.topk, 1.0 * model.hidden, 1.0 * model.vocab});
  if (widest * model.seq * job.batch.micro > max_micro_batch_elements) {
    return broken({"batch.micro", "model.seq"},
                  "one micro-batch makes a tensor above the limit of {:.0e} elements; lower batch.micro or model.seq",
                  max_micro_batch_elements);
  }
  return {};
}

}  // namespace

Verdict check_model(const Job& job) {
  const Model& model = job.model;
  if (job.training.fp8_params && job.training.precision != Precision::fp8) {
    return broken({"training.fp8_params", "optimizer.fp8_param_gather"},
                  "FP8 weights (training.fp8_params) need FP8 GEMMs; set training.precision=fp8, or switch them off");
  }
  if (!model.is_transformer()) return check_recording(job);
  if (!model.tensors.empty()) {
    return broken({"model.tensors"}, "the model has both model.tensors and model.layers; remove one");
  }
  int in_runs = 0;
  for (const LayerRun& run : model.runs) in_runs += run.layers;
  if (!model.runs.empty() && in_runs != model.layers) {
    return broken({"model.layers"}, "model.layers is {}, but its runs of layers hold {}; use that", model.layers,
                  in_runs);
  }
  if (model.head_dim == 0) {
    return broken({"model.heads"}, "model.heads is {}, but it must divide model.hidden ({}); use {}, or give head_dim",
                  model.heads, model.hidden, nearest_divisors(model.hidden, model.heads));
  }
  if (model.heads % model.kv_heads != 0) {
    return broken({"model.kv_heads"}, "model.kv_heads is {}, but it must divide model.heads ({}); use {}",
                  model.kv_heads, model.heads, nearest_divisors(model.heads, model.kv_heads));
  }
  if (model.experts > 0 && model.topk > model.experts) {
    return broken({"model.topk", "model.experts"}, "model.topk is {}, but there are only {} model.experts; lower it",
                  model.topk, model.experts);
  }
  return check_scale(job);
}

Verdict check_parallel(const Job& job) {
  if (auto violation = check_world(job)) return violation;
  if (!job.model.is_transformer()) return job.model.empty() ? Verdict{} : check_tensor_list(job.parallel);
  if (auto violation = check_tensor_split(job)) return violation;
  if (auto violation = check_pipeline(job)) return violation;
  return check_experts(job);
}

Verdict check_batch(const Job& job) {
  if (job.cluster.gpus == 0) return {};
  if (auto violation = check_batch_size(job, "batch.global", "batch.global", job.batch.global)) return violation;
  if (job.micro_batches() > max_micro_batches) {
    return broken({"batch.global"}, "batch.global makes {} micro-batches a rank, above the limit of {}; lower it",
                  job.micro_batches(), max_micro_batches);
  }
  if (const std::int64_t passes = job.micro_batches() * job.parallel.pp * job.parallel.vpp;
      passes > max_micro_batches) {
    return broken({"batch.global", "parallel.vpp", "parallel.pp"},
                  "micro-batches x parallel.pp x parallel.vpp is {}, above the limit of {}; lower batch.global", passes,
                  max_micro_batches);
  }
  return job.batch.rampup ? check_rampup(job, *job.batch.rampup) : Verdict{};
}

}  // namespace stepcast::rules
