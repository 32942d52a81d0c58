#include <nccl.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "kernels/lanes.hpp"
#include "tests/executor/fake_gpu/fake.hpp"

// NOLINTBEGIN(readability-identifier-naming): the names are NCCL's.

using namespace stepcast::testing::fake;
using stepcast::kernels::Type;

namespace {

using Number = stepcast::kernels::Lanes<1>;
using Bytes = std::vector<char>;

struct Clique {
  std::mutex mutex;
  std::map<std::pair<int, int>, std::deque<Bytes>> boxes;  ///< By sender and receiver.
  bool aborted = false;
};

/// Each of `targets` gets what `contribution` yields, and `conclude` gets one message from each of `sources`.
struct Call {
  std::vector<int> targets;
  std::vector<int> sources;
  std::function<Bytes()> contribution;
  std::function<void(const std::vector<Bytes>&)> conclude;
};

}  // namespace

struct ncclComm {
  std::shared_ptr<Clique> clique;
  int rank = 0;
  std::vector<int> members;
  std::vector<const void*> multipliers;
  std::deque<Call> awaited;
  cudaStream_t launching_on = nullptr;
  bool in_progress = true;

  void post(const std::vector<Call>& calls) {
    const std::lock_guard lock(clique->mutex);
    for (const Call& call : calls) {
      for (const int target : call.targets) clique->boxes[{rank, target}].push_back(call.contribution());
      awaited.push_back(call);
    }
  }

  ncclResult_t progress() {
    const std::lock_guard lock(clique->mutex);
    for (; !awaited.empty(); awaited.pop_front()) {
      const auto is_silent = [&](int source) { return clique->boxes[{source, rank}].empty(); };
      if (std::ranges::any_of(awaited.front().sources, is_silent))
        return clique->aborted ? ncclRemoteError : ncclInProgress;
      std::vector<Bytes> messages;
      for (const int source : awaited.front().sources) {
        messages.push_back(std::move(clique->boxes[{source, rank}].front()));
        clique->boxes[{source, rank}].pop_front();
      }
      awaited.front().conclude(messages);
    }
    return ncclSuccess;
  }
};

namespace {

struct OpenGroup {
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Call> calls;
  bool spoilt = false;
};
thread_local OpenGroup group;

std::size_t width_of(ncclDataType_t type) {
  return type == ncclUint8 ? 1 : type == ncclInt64 ? 8 : type == ncclFloat16 || type == ncclBfloat16 ? 2 : 4;
}
Type type_of(ncclDataType_t type) {
  return type == ncclFloat16 ? Type::fp16 : type == ncclBfloat16 ? Type::bf16 : Type::fp32;
}
Bytes bytes_at(const void* data, std::size_t size) {
  return {static_cast<const char*>(data), static_cast<const char*>(data) + size};
}

ncclResult_t add_call(ncclComm_t comm, cudaStream_t stream, Call call) {
  if (comm->in_progress) ++totals().broken_rules;
  group.spoilt |= fails();
  if (group.spoilt) return ncclSystemError;
  group.comm = comm;
  group.stream = stream;
  group.calls.push_back(std::move(call));
  return ncclSuccess;
}

/// As NCCL does it: an average multiplies first, and every partial result is rounded to the type.
Call reduction(ncclComm_t comm, const void* input, void* output, int inputs, int first, int count,
               ncclDataType_t data_type, ncclRedOp_t op) {
  const Type type = type_of(data_type);
  const bool whole = data_type == ncclInt32;
  const auto contribution = [=] {
    Bytes bytes = bytes_at(input, inputs * width_of(data_type));
    if (op < ncclAvg) return bytes;
    const float factor = op == ncclAvg ? rounded(1.0F / static_cast<float>(comm->members.size()), type)
                                       : Number::load(type, comm->multipliers[op - ncclNumOps], 0).at[0];
    for (int at = 0; at < inputs; ++at) (Number::load(type, input, at) * factor).store(type, bytes.data(), at);
    return bytes;
  };
  const auto join = [op](auto total, auto value) {
    return op == ncclMin ? std::min(total, value) : op == ncclMax ? std::max(total, value) : total + value;
  };
  const auto conclude = [=](const std::vector<Bytes>& terms) {
    std::memcpy(output, &terms.front()[first * width_of(data_type)], count * width_of(data_type));
    for (std::size_t term = 1; term < terms.size(); ++term) {
      for (int at = 0; at < count; ++at) {
        if (data_type == ncclInt64) {
          auto& total = static_cast<std::int64_t*>(output)[at];
          total = join(total, reinterpret_cast<const std::int64_t*>(terms[term].data())[first + at]);
        } else if (whole) {
          static_cast<int*>(output)[at] =
              join(static_cast<int*>(output)[at], reinterpret_cast<const int*>(terms[term].data())[first + at]);
        } else {
          const float total =
              join(Number::load(type, output, at).at[0], Number::load(type, terms[term].data(), first + at).at[0]);
          Number::all(total).store(type, output, at);
        }
      }
    }
  };
  return {comm->members, comm->members, contribution, conclude};
}

Call move(std::vector<int> targets, std::vector<int> sources, const void* input, void* output, std::size_t bytes) {
  return {std::move(targets), std::move(sources), [=] { return bytes_at(input, bytes); },
          [=](const std::vector<Bytes>& messages) {
            for (auto* to = static_cast<char*>(output); const Bytes& message : messages) {
              totals().broken_rules += message.size() != bytes;
              to = std::copy_n(message.begin(), std::min(message.size(), bytes), to);
            }
          }};
}

/// In place, the part must be this rank's own within the whole.
void check_overlap(const void* whole, const void* part, std::size_t part_bytes, ncclComm_t comm) {
  const auto offset = reinterpret_cast<std::uintptr_t>(part) - reinterpret_cast<std::uintptr_t>(whole);
  totals().broken_rules += offset < part_bytes * comm->members.size() && offset != part_bytes * comm->rank;
}

std::shared_ptr<Clique> clique_of(const ncclUniqueId& id) {
  static std::mutex mutex;
  static std::map<std::string, std::shared_ptr<Clique>> cliques;
  const std::lock_guard lock(mutex);
  return cliques.try_emplace(id.internal, std::make_shared<Clique>()).first->second;
}

}  // namespace

const char* ncclGetErrorString(ncclResult_t /*result*/) { return "a fault of the fake NCCL"; }
const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }
ncclResult_t ncclGetVersion(int* version) {
  *version = this_rank().nccl_version;
  return ncclSuccess;
}
ncclResult_t ncclMemAlloc(void** address, size_t bytes) {
  return cudaMalloc(address, bytes) == cudaSuccess ? ncclSuccess : ncclSystemError;
}
ncclResult_t ncclMemFree(void* address) { return cudaFree(address) == cudaSuccess ? ncclSuccess : ncclSystemError; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static std::atomic<int> made = 0;
  std::ranges::copy(std::to_string(++made), id->internal);
  return fails() ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank, ncclConfig_t* config) {
  totals().broken_rules += config->blocking != 0;
  *comm = new ncclComm{clique_of(id), rank};
  for (int member = 0; member < ranks; ++member) (*comm)->members.push_back(member);
  note_created();
  return fails() ? ncclSystemError : ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  *state = comm->progress();
  if (*state != ncclSuccess) return ncclSuccess;
  comm->in_progress = false;
  if (comm->launching_on != nullptr) set_launch_pending(std::exchange(comm->launching_on, nullptr), false);
  if (fails()) *state = ncclRemoteError;
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  totals().broken_rules += comm->in_progress;
  delete comm;
  --totals().live_objects;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  ++totals().aborts;
  totals().stalls = false;
  {
    const std::lock_guard lock(comm->clique->mutex);
    comm->clique->aborted = true;
  }
  comm->in_progress = false;
  return ncclCommDestroy(comm);
}

ncclResult_t ncclCommRegister(ncclComm_t /*comm*/, void* /*memory*/, size_t /*bytes*/, void** /*handle*/) {
  ++totals().registrations;
  return fails() ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t /*type*/,
                                      ncclScalarResidence_t /*residence*/, ncclComm_t comm) {
  *op = static_cast<ncclRedOp_t>(ncclNumOps + comm->multipliers.size());
  comm->multipliers.push_back(scalar);
  return fails() ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclGroupStart() { return ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  const OpenGroup ended = std::exchange(group, {});
  if (ended.calls.empty()) return ncclSuccess;
  if (ended.spoilt || fails()) return ncclSystemError;
  if (is_capturing(ended.stream)) {
    submit(ended.stream, [ended] {
      ended.comm->post(ended.calls);
      while (ended.comm->progress() == ncclInProgress) std::this_thread::yield();
      return ended.comm->awaited.empty();
    });
  } else {
    submit(ended.stream, [] { return true; });
    ended.comm->post(ended.calls);
  }
  ended.comm->in_progress = true;
  set_launch_pending(ended.comm->launching_on = ended.stream, true);
  return ncclInProgress;
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return add_call(comm, stream, reduction(comm, input, output, count, 0, count, type, op));
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  check_overlap(input, output, count * width_of(type), comm);
  return add_call(comm, stream,
                  reduction(comm, input, output, count * comm->members.size(), count * comm->rank, count, type, op));
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  check_overlap(output, input, count * width_of(type), comm);
  return add_call(comm, stream, move(comm->members, comm->members, input, output, count * width_of(type)));
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return add_call(
      comm, stream,
      move(comm->rank == root ? comm->members : std::vector<int>{}, {root}, input, output, count * width_of(type)));
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add_call(comm, stream, move({peer}, {}, data, nullptr, count * width_of(type)));
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return add_call(comm, stream, move({}, {peer}, nullptr, data, count * width_of(type)));
}

// NOLINTEND(readability-identifier-naming)
