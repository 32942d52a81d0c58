#include "sim/model/sizes.hpp"

#include <algorithm>
#include <cmath>

#include "sim/job/job.hpp"
#include "sim/job/model_kernels.hpp"
#include "sim/model/modules.hpp"

namespace stepcast {
namespace {

bool has_dropout(const Job& job) {
  const Training& training = job.training;
  if (training.software == Software::native) return false;
  return training.dropout.value_or(model_kernels_of(training.software).dropout &&
                                   job.model.positions == Positions::learned);
}

}  // namespace

Sizes::Sizes(const Job& job)
    : type(job.training.model_type()),
      gemm_type(job.training.precision == Precision::fp8 ? DType::fp8 : type),
      residual_type(job.training.fp32_residual_connection ? DType::fp32 : type),
      width(bytes_of(type)),
      hidden(job.model.hidden),
      sequence(job.model.seq / job.parallel.cp),
      tokens(job.batch.micro * sequence),
      own_tokens(job.parallel.sequence_parallel ? tokens / job.parallel.tp : tokens),
      scored_tokens(std::max<std::int64_t>(1, std::llround(static_cast<double>(tokens) * job.model.scored_fraction))),
      heads(job.model.heads / job.parallel.tp),
      kv_heads(std::max(1, job.model.kv_heads / job.parallel.tp)),
      query_columns(heads * job.model.head_dim),
      key_columns(kv_heads * job.model.head_dim),
      ffn_columns(job.model.ffn / job.parallel.tp),
      fc1_columns(job.model.gated_mlp ? 2 * ffn_columns : ffn_columns),
      vocab(vocab_per_rank(job)),
      mlps(job.model.experts > 0 ? job.model.experts / job.parallel.ep : 1),
      mlp_tokens(job.model.experts > 0 ? tokens * job.model.topk : tokens),
      dropout(has_dropout(job)) {}

}  // namespace stepcast
