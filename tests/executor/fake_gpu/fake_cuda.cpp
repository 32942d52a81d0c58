#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <set>
#include <vector>

#include "kernels/cpu/run.hpp"
#include "kernels/cuda/run.hpp"
#include "tests/executor/fake_gpu/fake.hpp"

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.

struct CUgraph_st {
  std::vector<std::function<bool()>> nodes;
};
struct CUgraphExec_st : CUgraph_st {};
/// Within a capture, the nodes that come before it.
using Predecessors = std::optional<std::set<std::size_t>>;
struct CUstream_st {
  Predecessors captured;
  bool launch_pending = false;
};
struct CUevent_st {
  Predecessors captured;
  int capture_number = 0;
};

namespace stepcast::testing::fake {
namespace {

struct Context {
  int device = 0;
  CUstream_st default_stream;
  std::optional<CUgraph_st> capture;
  std::vector<cudaStream_t> capturing_streams;
  int capture_number = 0;
};
thread_local Context context;

cudaError_t broken_rule() {
  ++totals().broken_rules;
  return cudaErrorStreamCaptureUnsupported;
}

CUstream_st& usable(cudaStream_t stream) {
  if (stream != nullptr && stream->launch_pending) broken_rule();
  return stream != nullptr ? *stream : context.default_stream;
}

template <class Object>
cudaError_t create(Object** made, Object value = {}) {
  if (fails()) return cudaErrorUnknown;
  *made = new Object(std::move(value));
  note_created();
  return cudaSuccess;
}

template <class Object>
cudaError_t destroy(Object* object) {
  delete object;
  --totals().live_objects;
  return cudaSuccess;
}

cudaError_t outcome() { return fails() ? cudaErrorUnknown : cudaSuccess; }

}  // namespace

Totals& totals() {
  static Totals shared;
  return shared;
}

RankState& this_rank() {
  thread_local RankState state;
  return state;
}

bool fails() { return ++this_rank().calls == this_rank().failing_call; }

void note_created() {
  ++totals().live_objects;
  ++this_rank().creations;
}

bool is_capturing(cudaStream_t stream) { return usable(stream).captured.has_value(); }
void set_launch_pending(cudaStream_t stream, bool pending) { stream->launch_pending = pending; }

cudaError_t submit(cudaStream_t stream, std::function<bool()> work) {
  if (context.capture && !is_capturing(stream)) return broken_rule();
  if (!is_capturing(stream)) return work() ? cudaSuccess : cudaErrorLaunchFailure;
  stream->captured->insert(context.capture->nodes.size());
  context.capture->nodes.push_back(std::move(work));
  return cudaSuccess;
}

}  // namespace stepcast::testing::fake

using namespace stepcast::testing::fake;

cudaError_t stepcast::kernels::cuda::run(const Launch& launch, cudaStream_t stream) {
  if (fails()) return cudaErrorUnknown;
  return submit(stream, [launch] {
    cpu::run(launch);
    return true;
  });
}

extern "C" int gethostname(char* name, size_t length) noexcept {
  name[this_rank().host.copy(name, length - 1)] = '\0';
  return 0;
}

const char* cudaGetErrorString(cudaError_t /*error*/) { return "a fault of the fake GPU"; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 8;
  return outcome();
}
cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaGetDevice(int* device) {
  *device = context.device;
  return outcome();
}
cudaError_t cudaSetDevice(int device) {
  context.device = device;
  return outcome();
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {.name = "fake GPU", .uuid = {{static_cast<char>(device), this_rank().host.front()}}};
  properties->major = this_rank().architecture / 10;
  properties->minor = this_rank().architecture % 10;
  return outcome();
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* /*attributes*/, const void* /*function*/) {
  return this_rank().architecture < 80 ? cudaErrorNoKernelImageForDevice : outcome();
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = size_t{1} << 30;
  return outcome();
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  if (fails()) return cudaErrorMemoryAllocation;
  *address = std::memset(std::aligned_alloc(256, (bytes + 255) / 256 * 256), 0xff, bytes);
  this_rank().allocated_bytes += static_cast<std::int64_t>(bytes);
  note_created();
  return cudaSuccess;
}
cudaError_t cudaFree(void* address) {
  std::free(address);
  --totals().live_objects;
  return cudaSuccess;
}
cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t stream) {
  return fails() ? cudaErrorUnknown : submit(stream, [=] { return std::memset(address, value, bytes) != nullptr; });
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/, cudaStream_t stream) {
  return fails() ? cudaErrorUnknown : submit(stream, [=] { return std::memcpy(to, from, bytes) != nullptr; });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) { return create(stream); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return destroy(stream); }
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (stream->launch_pending) return cudaErrorNotReady;
  return is_capturing(stream) ? broken_rule() : outcome();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) { return create(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return destroy(event); }
cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (totals().stalls) return cudaErrorNotReady;
  return event->captured ? broken_rule() : cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *event = {usable(stream).captured, context.capture_number};
  return outcome();
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t /*start*/, cudaEvent_t /*end*/) {
  *milliseconds = 0;
  return outcome();
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  if (fails()) return cudaErrorUnknown;
  const bool within_capture = event->captured && context.capture && event->capture_number == context.capture_number;
  if (!within_capture) return event->captured || is_capturing(stream) ? broken_rule() : cudaSuccess;
  if (!is_capturing(stream)) context.capturing_streams.emplace_back(stream)->captured.emplace();
  stream->captured->insert(event->captured->begin(), event->captured->end());
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) { return cudaSuccess; }
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  if (fails()) return cudaErrorUnknown;
  context.capture.emplace();
  ++context.capture_number;
  context.capturing_streams.emplace_back(stream)->captured.emplace();
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const bool all_joined = stream->captured->size() == context.capture->nodes.size();
  for (cudaStream_t member : context.capturing_streams) member->captured.reset();
  context.capturing_streams.clear();
  CUgraph_st captured = std::move(*context.capture);
  context.capture.reset();
  return all_joined ? create(graph, std::move(captured)) : cudaErrorStreamCaptureUnjoined;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return destroy(graph); }
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long /*flags*/) {
  return create(executable, {*graph});
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return destroy(executable); }
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  if (fails()) return cudaErrorUnknown;
  return submit(stream,
                [=] { return std::ranges::all_of(executable->nodes, [](const auto& node) { return node(); }); });
}

// NOLINTEND(readability-identifier-naming)
