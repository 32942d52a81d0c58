#pragma once

#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "sim/model/transformer.hpp"
#include "sim/plan/workload/block_writer.hpp"

namespace stepcast {

enum class BlockKind { forward, recompute, backward, recompute_and_backward, deferred };

/// Writes each of a transformer's blocks into the workload when it is first called, and hands out calls of it.
class BlockLibrary {
 public:
  /// The last stage must have its tensors before the head is called.
  BlockLibrary(const Job& job, const Transformer& model, Workload& workload)
      : job_(job), model_(model), workload_(workload), groups_(job, workload) {}

  Call call(const ModelLayer& layer, BlockKind kind, int micro_batch);
  Call exchange(const Exchange& exchange);
  Call arrival(const Exchange& exchange);

 private:
  Call store(BlockWriter&& writer);
  std::vector<MarkedTensor> marks_of(const ModelLayer& layer) const;
  void write_pass(BlockWriter& out, const ModelLayer& layer, Purpose purpose) const;
  Call write(const ModelLayer& layer, BlockKind kind, bool first_micro_batch);
  Call write_once(std::vector<std::pair<Exchange, Call>>& written, const Exchange& exchange,
                  void (*write_block)(BlockWriter&, const Exchange&));

  const Job& job_;
  const Transformer& model_;
  Workload& workload_;
  Groups groups_;
  std::map<std::tuple<const ModelLayer*, BlockKind, bool>, Call> computations_;
  std::vector<std::pair<Exchange, Call>> exchanges_;
  std::vector<std::pair<Exchange, Call>> arrivals_;
};

}  // namespace stepcast
