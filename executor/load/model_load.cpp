#include "executor/load/model_load.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "kernels/random.hpp"
#include "sim/base/errors.hpp"
#include "sim/base/units.hpp"

namespace stepcast::executor {
namespace {

/// Far larger than any cache, so a longer pass is as many copies of this size.
constexpr std::int64_t largest_copy_bytes = 512 * mebibyte;
/// Attention as GEMMs takes so few heads at a time that a CPU's scores stay in the cache, and so many that they fill
/// a GPU.
constexpr std::int64_t most_scores(bool on_cpu) { return (on_cpu ? 8 : 128) * mebibyte; }
constexpr std::int64_t least_scratch_bytes = 16 * mebibyte;
constexpr std::int64_t most_filler_rows = 2048;
constexpr std::int64_t filler_edge(bool on_cpu) { return on_cpu ? 256 : 4096; }

/// The GEMMs of attention over some of its heads. A causal mask spares half of the keys.
std::vector<Gemm> gemms_of(const Attention& attention, bool on_cpu) {
  const std::int64_t queries = attention.queries;
  const std::int64_t keys = attention.causal ? ceil_div(attention.keys, 2) : attention.keys;
  const std::int64_t all_heads = std::int64_t{attention.batch} * attention.heads;
  std::int64_t heads = std::clamp<std::int64_t>(most_scores(on_cpu) / (queries * keys), 1, all_heads);
  while (all_heads % heads != 0) --heads;
  const DType type = bytes_of(attention.type) == 1 ? DType::bf16 : attention.type;
  const Gemm scores{queries, keys, attention.head_dim, heads, type, type};
  const Gemm by_query{queries, attention.head_dim, keys, heads, type, type};
  const Gemm by_key{keys, attention.head_dim, queries, heads, type, type};
  if (!attention.backward) return {scores, by_query};
  return {scores, by_key, scores, by_query, by_key};
}

/// The room that the work needs in each region of the scratch. The CPU computes in fp32.
std::int64_t region_bytes(const Work& work, bool on_cpu) {
  if (const auto* pass = std::get_if<MemoryPass>(&work)) return std::min(pass->bytes, largest_copy_bytes) / 2;
  if (const auto* gemm = std::get_if<Gemm>(&work)) {
    const auto width = [&](DType type) { return on_cpu ? 4 : std::max<std::int64_t>(2, bytes_of(type)); };
    return gemm->batch *
           std::max(std::max(gemm->m, gemm->n) * gemm->k * width(gemm->input), gemm->m * gemm->n * width(gemm->output));
  }
  if (const auto* attention = std::get_if<Attention>(&work)) {
    std::int64_t bytes = on_cpu ? 0 : 3 * attention_slot_bytes(*attention);
    for (const Gemm& gemm : gemms_of(*attention, on_cpu)) bytes = std::max(bytes, region_bytes(gemm, on_cpu));
    return bytes;
  }
  return std::max(most_filler_rows, filler_edge(on_cpu)) * filler_edge(on_cpu) * 4;
}

/// Random bits that are a moderate number in every floating type. Zeros would draw less power, and so run faster.
void fill_with_noise(Device& device, std::byte* region, std::int64_t bytes) {
  std::vector<std::uint64_t> words(std::min(bytes, least_scratch_bytes) / 8);
  for (std::size_t index = 0; index < words.size(); ++index) {
    words[index] = (kernels::mixed(0, index) & 0x81bf81bf81bf81bf) | 0x3c003c003c003c00;
  }
  const auto pattern = std::as_bytes(std::span(words));
  for (std::int64_t done = 0; done < bytes; done += std::ssize(pattern)) {
    device.upload(region + done, pattern.first(std::min(std::ssize(pattern), bytes - done)));
  }
}

}  // namespace

void LoadList::run(Device& device, Stream stream) const {
  for (std::int64_t repeat = 0; repeat < repeats; ++repeat) {
    for (const PreparedLoad load : loads) device.run_load(load, stream);
  }
}

LoadNeeds needs_of(const Plan& plan, const Program& program) {
  LoadNeeds needs;
  const auto add = [&](const Operation& operation) {
    if (const auto* kernel = std::get_if<Kernel>(&operation.body)) {
      if (std::holds_alternative<PricedOnly>(kernel->action)) needs.works.push_back(&kernel->work);
    } else if (const auto* call = std::get_if<Collective>(&operation.body); call != nullptr && !call->output.exists()) {
      needs.traffic_bytes = std::max(needs.traffic_bytes, call->elements * bytes_of(call->type));
    } else if (const auto* send = std::get_if<Transfer>(&operation.body); send != nullptr && !send->data.exists()) {
      needs.traffic_bytes = std::max(needs.traffic_bytes, send->elements * bytes_of(send->type));
    }
  };
  std::set<int> blocks;
  for (const Call& call : plan.stage_of(program).schedule) blocks.insert(call.block);
  for (const int block : blocks) std::ranges::for_each(plan.workload->blocks[block].operations, add);
  for (const StepVariant& variant : program.variants) std::ranges::for_each(variant.operations, add);
  return needs;
}

ModelLoad::ModelLoad(Device& device, const LoadNeeds& needs)
    : device_(device),
      on_cpu_(device.info().is_cpu),
      scratch_{.bytes = least_scratch_bytes},
      traffic_bytes_(needs.traffic_bytes) {
  for (const Work* work : needs.works)
    scratch_.bytes = std::max(scratch_.bytes, round_up(region_bytes(*work, on_cpu_), 256));
  if (bytes() > device.info().available_bytes) {
    throw MachineError(
        fmt::format("the forward and backward load needs {} of scratch memory, and {} has {}; lower "
                    "batch.micro, or leave the load out with --no-load",
                    format_bytes(bytes()), device.info().name, format_bytes(device.info().available_bytes)));
  }
  for (std::byte** region : {&scratch_.first, &scratch_.second, &scratch_.output}) {
    *region = static_cast<std::byte*>(device.allocate(scratch_.bytes, false));
    fill_with_noise(device, *region, scratch_.bytes);
  }
  if (traffic_bytes_ == 0) return;
  traffic_source_ = device.allocate(traffic_bytes_, false);
  traffic_target_ = device.allocate(traffic_bytes_, false);
}

const LoadList& ModelLoad::list_for(const Work& work) {
  const auto found = lists_.find(&work);
  if (found != lists_.end()) return found->second;
  return lists_[&work] = std::visit([&](const auto& kind) { return lower(kind); }, work);
}

const LoadList& ModelLoad::list_for(const StandIn& stand_in) {
  return stand_ins_.emplace_back(LoadList{{device_.prepare_load(stand_in, scratch_).value()}});
}

/// A device that lacks the GEMM's types runs it in fp16, which all have.
PreparedLoad ModelLoad::prepare(Gemm gemm) {
  if (gemm.m * gemm.n * gemm.k * gemm.batch == 0) return device_.prepare_load(CopyLoad{}, scratch_).value();
  if (const auto prepared = device_.prepare_load(gemm, scratch_)) return *prepared;
  gemm.input = gemm.output = DType::fp16;
  if (const auto prepared = device_.prepare_load(gemm, scratch_)) return *prepared;
  throw MachineError(fmt::format("{} has no kernel for {} GEMMs of {} x {} x {}; leave the load out with --no-load",
                                 device_.info().name, gemm.batch, gemm.m, gemm.n, gemm.k));
}

LoadList ModelLoad::lower(const MemoryPass& pass) {
  const std::int64_t launches = std::max<std::int64_t>({1, pass.launches, ceil_div(pass.bytes, largest_copy_bytes)});
  return {{device_.prepare_load(CopyLoad{pass.bytes / launches}, scratch_).value()}, launches};
}

LoadList ModelLoad::lower(const Attention& attention) {
  if (const auto fused = device_.prepare_load(attention, scratch_)) return {{*fused}};
  unfused_attention_ = true;
  LoadList list;
  for (const Gemm& gemm : gemms_of(attention, on_cpu_)) {
    list.loads.push_back(prepare(gemm));
    list.repeats = std::int64_t{attention.batch} * attention.heads / gemm.batch;
  }
  return list;
}

Gemm ModelLoad::filler(std::int64_t rows) const {
  return {rows, filler_edge(on_cpu_), filler_edge(on_cpu_), 1, DType::fp16, DType::fp16};
}

double ModelLoad::filler_row_seconds() {
  if (filler_row_seconds_) return *filler_row_seconds_;
  constexpr int timed_runs = 20;
  const LoadList list{{prepare(filler(most_filler_rows))}, timed_runs};
  const Event start = device_.add_event(true);
  const Event end = device_.add_event(true);
  list.run(device_, Stream::main);
  device_.record(start, Stream::main);
  list.run(device_, Stream::main);
  device_.record(end, Stream::main);
  device_.finish(Stream::main);
  return filler_row_seconds_.emplace(device_.seconds_between(start, end) / (timed_runs * most_filler_rows));
}

/// Work that is known only by its time becomes a fixed amount of GEMM that takes that long alone, and longer beside
/// traffic.
LoadList ModelLoad::lower(const TimedWork& timed) {
  const std::int64_t rows = std::max<std::int64_t>(1, std::llround(timed.seconds / filler_row_seconds()));
  const std::int64_t launches = ceil_div(rows, most_filler_rows);
  return {{prepare(filler(rows / launches))}, launches};
}

}  // namespace stepcast::executor
