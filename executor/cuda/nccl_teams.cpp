#include "executor/cuda/nccl_teams.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace stepcast::executor {
namespace {

ncclDataType_t reduced_type(DType type) {
  switch (type) {
    case DType::fp32: return ncclFloat32;
    case DType::fp16: return ncclFloat16;
    case DType::bf16: return ncclBfloat16;
    case DType::int32: return ncclInt32;
    case DType::int64: return ncclInt64;
    default: throw std::logic_error(fmt::format("the plan reduces {}, which NCCL cannot", name_of(type)));
  }
}

ncclRedOp_t operator_of(const CollectiveCall& call, ncclComm_t communicator) {
  if (!reduces(call.op)) return ncclSum;
  const ncclDataType_t type = reduced_type(call.type);
  switch (call.reduction) {
    case Reduction::sum: return ncclSum;
    case Reduction::average: return ncclAvg;
    case Reduction::min: return ncclMin;
    case Reduction::max: return ncclMax;
    case Reduction::premultiplied_sum: break;
  }
  // The collective reads the multiplier as it runs, so one operator serves every step. It ends with its communicator.
  ncclRedOp_t made = ncclSum;
  check(ncclRedOpCreatePreMulSum(&made, call.multiplier, type, ncclScalarDevice, communicator),
        "ncclRedOpCreatePreMulSum");
  return made;
}

/// What only moves travels as bytes, so that it needs no type that an older NCCL or GPU lacks.
void queue(const CollectiveCall& call, ncclRedOp_t op, int ranks, ncclComm_t communicator, cudaStream_t stream) {
  const std::int64_t bytes = call.elements * bytes_of(call.type);
  if (call.op == CollectiveOp::all_reduce) {
    check(ncclAllReduce(call.input, call.output, call.elements, reduced_type(call.type), op, communicator, stream),
          "ncclAllReduce");
  } else if (call.op == CollectiveOp::reduce_scatter) {
    check(ncclReduceScatter(call.input, call.output, call.elements / ranks, reduced_type(call.type), op, communicator,
                            stream),
          "ncclReduceScatter");
  } else if (call.op == CollectiveOp::all_gather) {
    check(ncclAllGather(call.input, call.output, bytes / ranks, ncclUint8, communicator, stream), "ncclAllGather");
  } else {
    check(ncclBroadcast(call.input, call.output, bytes, ncclUint8, call.root, communicator, stream), "ncclBroadcast");
  }
}

void queue(const TransferCall& call, ncclComm_t communicator, cudaStream_t stream) {
  if (call.sends) return check(ncclSend(call.data, call.bytes, ncclUint8, call.peer, communicator, stream), "ncclSend");
  check(ncclRecv(call.data, call.bytes, ncclUint8, call.peer, communicator, stream), "ncclRecv");
}

/// Leaves no NCCL group open when a call inside it fails.
class NcclGroup {
 public:
  NcclGroup() { check(ncclGroupStart(), "ncclGroupStart"); }
  NcclGroup(const NcclGroup&) = delete;
  NcclGroup& operator=(const NcclGroup&) = delete;
  ~NcclGroup() {
    if (open_) ncclGroupEnd();
  }

  void end() {
    open_ = false;
    check(ncclGroupEnd(), "ncclGroupEnd");
  }

 private:
  bool open_ = true;
};

ncclResult_t state_of(ncclComm_t communicator, const char* call) {
  ncclResult_t state = ncclSuccess;
  check(ncclCommGetAsyncError(communicator, &state), "ncclCommGetAsyncError");
  check(state, call);
  return state;
}

}  // namespace

NcclTeams::~NcclTeams() { abort(); }

void NcclTeams::abort() noexcept {
  // An interrupted wait lets go at once. A launch that is stuck behind a full queue does so only after the abort.
  const std::unique_lock lock(calling_, std::chrono::seconds(1));
  if (aborted_.exchange(true) || teams_.empty()) return;
  // As one group, all kernels are told to quit before any communicator waits for the GPU.
  ncclGroupStart();
  for (const TeamState& team : teams_) {
    if (team.communicator != nullptr) ncclCommAbort(team.communicator);
  }
  ncclGroupEnd();
}

void NcclTeams::require_unaborted() const {
  if (aborted_) throw MachineError("the NCCL communicators were aborted");
}

void NcclTeams::close() noexcept {
  if (aborted_) return;
  for (const TeamState& team : teams_) ncclCommDestroy(team.communicator);
  teams_.clear();
}

ncclUniqueId NcclTeams::share_id(RankGroup members) {
  ncclUniqueId id{};
  const auto bytes = std::as_writable_bytes(std::span(&id, 1));
  if (network_.rank() == members.first) {
    check(ncclGetUniqueId(&id), "ncclGetUniqueId");
    for (int index = 1; index < members.size; ++index) network_.send(host_channel, members.member(index), bytes);
  } else {
    network_.receive(host_channel, members.first, bytes);
  }
  settle(network_, "the other members of a communicator");
  return id;
}

void NcclTeams::await(ncclComm_t communicator, const char* call) {
  require_unaborted();
  for (Waiter waiter(network_, call); state_of(communicator, call) == ncclInProgress;) waiter.pause();
}

Team NcclTeams::add(const TeamSpec& spec) {
  const ncclUniqueId id = share_id(spec.members);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  if (spec.max_channels > 0) {
    config.minCTAs = 1;
    config.maxCTAs = spec.max_channels;
  }
  TeamState& team = teams_.emplace_back();
  team.index = (network_.rank() - spec.members.first) / spec.members.stride;
  team.size = spec.members.size;
  check(ncclCommInitRankConfig(&team.communicator, team.size, id, team.index, &config), "ncclCommInitRankConfig");
  await(team.communicator, "the start of an NCCL communicator");
  return static_cast<Team>(teams_.size() - 1);
}

void NcclTeams::register_memory(TeamState& team, const void* address) {
  for (const std::span<std::byte> memory : registrable_) {
    const bool holds = !std::less<>()(address, memory.data()) && std::less<>()(address, memory.data() + memory.size());
    if (!holds || !team.registered.insert(memory.data()).second) continue;
    void* handle = nullptr;  // It ends with the communicator.
    check(ncclCommRegister(team.communicator, memory.data(), memory.size(), &handle), "ncclCommRegister");
    await(team.communicator, "ncclCommRegister");
  }
}

PreparedExchange NcclTeams::prepare(Exchange exchange) {
  TeamState& team = teams_[static_cast<int>(exchange.team)];
  Prepared prepared{.done = make_event(false)};
  for (const CollectiveCall& call : std::exchange(exchange.collectives, {})) {
    if (call.op == CollectiveOp::alltoall || call.op == CollectiveOp::sendrecv) {
      for (const TransferCall& transfer : transfers_of(call, team.index, team.size))
        exchange.transfers.push_back(transfer);
      continue;
    }
    if (call.registered) {
      register_memory(team, call.input);
      register_memory(team, call.output);
    }
    exchange.collectives.push_back(call);
    prepared.operators.push_back(operator_of(call, team.communicator));
  }
  prepared.exchange = std::move(exchange);
  return keep(std::move(prepared));
}

std::optional<PreparedExchange> NcclTeams::prepare_graph() {
  if (teams_.empty()) return std::nullopt;
  Prepared prepared{.done = make_event(false)};
  prepared.exchange.name = "one in the step's CUDA graph";
  return keep(std::move(prepared));
}

PreparedExchange NcclTeams::keep(Prepared prepared) {
  const std::lock_guard lock(mutex_);
  exchanges_.push_back(std::move(prepared));
  return static_cast<PreparedExchange>(exchanges_.size() - 1);
}

void NcclTeams::replace_calls(PreparedExchange exchange, const Exchange& calls) {
  Prepared& prepared = exchanges_[static_cast<int>(exchange)];
  prepared.exchange.collectives = calls.collectives;
  prepared.exchange.transfers = calls.transfers;
  prepared.operators.assign(calls.collectives.size(), ncclSum);
}

void NcclTeams::count_launch(Prepared& prepared) {
  const std::lock_guard lock(mutex_);
  prepared.launch_number = ++launches_;
}

void NcclTeams::follow_graph(PreparedExchange graph, cudaStream_t stream) {
  Prepared& prepared = exchanges_[static_cast<int>(graph)];
  count_launch(prepared);
  check(cudaEventRecord(prepared.done.get(), stream), "cudaEventRecord");
}

void NcclTeams::launch(PreparedExchange exchange, cudaStream_t stream, bool captured) {
  Prepared& prepared = exchanges_[static_cast<int>(exchange)];
  const TeamState& team = teams_[static_cast<int>(prepared.exchange.team)];
  count_launch(prepared);
  const std::lock_guard lock(calling_);
  require_unaborted();
  NcclGroup group;
  for (std::size_t index = 0; index < prepared.operators.size(); ++index) {
    queue(prepared.exchange.collectives[index], prepared.operators[index], team.size, team.communicator, stream);
  }
  for (const TransferCall& transfer : prepared.exchange.transfers) queue(transfer, team.communicator, stream);
  group.end();
  // Until then NCCL's own thread has not put the kernel on the stream, and a later event would overtake it.
  await(team.communicator, "the launch of a collective");
  if (!captured) check(cudaEventRecord(prepared.done.get(), stream), "cudaEventRecord");
}

void NcclTeams::check_health() const {
  // A launch in progress checks its own communicator.
  const std::unique_lock lock(calling_, std::try_to_lock);
  require_unaborted();
  if (!lock) return;
  for (const TeamState& team : teams_) state_of(team.communicator, "an NCCL communicator");
}

const NcclTeams::Prepared* NcclTeams::earliest_open() const {
  const Prepared* earliest = nullptr;
  for (const Prepared& prepared : exchanges_) {
    if (prepared.launch_number == 0 || (earliest != nullptr && prepared.launch_number > earliest->launch_number))
      continue;
    if (cudaEventQuery(prepared.done.get()) == cudaErrorNotReady) earliest = &prepared;
  }
  return earliest;
}

std::string NcclTeams::last_collective() const {
  const std::lock_guard lock(mutex_);
  if (launches_ == 0) return {};
  const Prepared* open = earliest_open();
  return (open != nullptr ? *open : *std::ranges::find(exchanges_, launches_, &Prepared::launch_number)).exchange.name;
}

std::optional<std::int64_t> NcclTeams::oldest_open_launch() const {
  const std::lock_guard lock(mutex_);
  const Prepared* open = earliest_open();
  if (open == nullptr) return std::nullopt;
  check_health();
  return open->launch_number;
}

}  // namespace stepcast::executor
