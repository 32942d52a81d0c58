#include <doctest/doctest.h>
#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "sim/base/document.hpp"
#include "sim/base/errors.hpp"
#include "sim/job/options.hpp"
#include "sim/plan/builder/local_kernels.hpp"
#include "sim/plan/planner.hpp"
#include "tests/support/jobs.hpp"
#include "tests/support/random_jobs.hpp"

namespace stepcast {
namespace {

using Numbers = std::vector<std::int64_t>;

/// Tensors t0, t1 and so on, in gradient-ready order.
Plan listed_plan(const Numbers& sizes, int gpus, std::string_view optimizer) {
  std::string tensors;
  for (std::size_t index = 0; index < sizes.size(); ++index)
    tensors += fmt::format("{{name: t{}, elements: {}}},", index, sizes[index]);
  return make_plan(testing::job_from(fmt::format("model: {{tensors: [{}]}}\ncluster: {{topology: dgx-a100, gpus: {}}}\n"
                                                 "training: {{precision: fp16}}\noptimizer: {{{}}}",
                                                 tensors, gpus, optimizer)),
                   8);
}

const ShardLayout& layout_of(const Plan& plan) { return plan.programs.front().partitions.front().layout; }

Numbers offsets(const ShardLayout& layout) {
  Numbers found;
  for (const Placement& placement : layout.placements) found.push_back(placement.extent.begin);
  return found;
}

Numbers piece_ends(const ShardLayout& layout) {
  Numbers found;
  for (const Extent piece : layout.pieces) found.push_back(piece.end);
  return found;
}

bool has_defect(const Plan& plan, std::string_view id) {
  return std::ranges::find(plan.defects, id, &UpstreamDefect::id) != plan.defects.end();
}

TEST_CASE("LAMB lays tensors out in reverse ready order, aligned and padded to pages") {
  const Plan plan = listed_plan({3000, 64, 5000, 100, 1000}, 2, "kind: lamb, dwu_num_blocks: 2, dwu_num_chunks: 2");
  const ShardLayout& layout = layout_of(plan);
  CHECK(offsets(layout) == Numbers{0, 1024, 1152, 6208, 6272});
  CHECK(piece_ends(layout) == Numbers{2560, 5120, 7680, 10240});

  Numbers second_rank;
  for (const Fragment& fragment : layout.fragments(layout.whole(), 1)) {
    second_rank.insert(second_rank.end(), {fragment.placement, fragment.elements});
  }
  CHECK(second_rank == Numbers{2, 1280, 2, 1280, 4, 1280, 4, 312});
  CHECK(View{0, Order::packed}.offset_of(layout.fragments({7000, 7001}).at(0), layout) == 8280);

  std::int64_t state_bytes = 0;
  for (const Buffer& buffer : plan.programs.front().buffers) {
    if (buffer.elements >= layout.local_elements() && buffer.item != MemoryItem::weights &&
        buffer.item != MemoryItem::gradients) {
      state_bytes += buffer.elements * bytes_of(buffer.type);
    }
  }
  CHECK(state_bytes == 143'360);
}

TEST_CASE("LAMB's default group never straddles nodes") {
  for (const auto& [gpus, group] : std::map<int, int>{{6, 6}, {12, 4}, {20, 4}, {64, 8}, {500, 4}}) {
    CHECK(layout_of(listed_plan({100}, gpus, "kind: lamb")).owners.size == group);
  }
}

TEST_CASE("LAMB's aliased weights follow param_order, which must list each tensor once") {
  const std::string aliased = "kind: lamb, set_param_views_to_flat_buffer: true, param_order: ";
  const Plan plan = listed_plan({100, 200, 300}, 1, aliased + "[t1, 2, t2]");
  CHECK(offsets(layout_of(plan)) == Numbers{0, 256, 384});
  CHECK_THROWS_WITH_AS(listed_plan({1, 1}, 1, aliased + "[t0]"), doctest::Contains("leaves out \"t1\""), InputError);
  CHECK_THROWS_WITH_AS(listed_plan({1, 1}, 1, aliased + "[t0, t0]"), doctest::Contains("twice"), InputError);
}

TEST_CASE("LAMB names the upstream defects that its settings meet") {
  const std::string single = "kind: lamb, dwu_num_blocks: 1, dwu_num_chunks: 1, ";
  CHECK(has_defect(listed_plan({90000}, 2, "kind: lamb"), "lamb-fragment-norms"));
  CHECK_FALSE(has_defect(listed_plan({90000}, 2, single), "lamb-fragment-norms"));
  CHECK(has_defect(listed_plan({90000}, 2, single + "clip_after_ar: false"), "lamb-clip-zero"));
  CHECK(has_defect(listed_plan({90000}, 16, single + "full_ar: true"), "lamb-full-ar-group"));
  CHECK_FALSE(has_defect(listed_plan({90000}, 16, single + "full_ar: true, dwu_num_ag_pg: 1"), "lamb-full-ar-group"));
  CHECK(has_defect(listed_plan({10}, 2, single), "lamb-empty-rank"));
}

TEST_CASE("Apex's multi-tensor kernels close a launch at their block and tensor limits") {
  for (const auto& [depth, launches] : std::map<int, int>{{1, 1}, {2, 2}, {3, 3}, {5, 4}}) {
    MultiTensorLaunches counter(depth);
    for (int tensor = 0; tensor < 100; ++tensor) counter.add(1000);
    CHECK(counter.launches() == launches);
  }
  MultiTensorLaunches counter(1);
  counter.add(50'000'000);
  CHECK(counter.launches() == 3);
}

TEST_CASE("Apex's Adam cuts equal buckets and lets tensors spill across them") {
  CHECK(piece_ends(layout_of(listed_plan({5}, 8, "kind: adam"))) == Numbers{26'214'400});
  CHECK(piece_ends(layout_of(listed_plan({5}, 24, "kind: adam, grad_sync_dtype: bf16"))) == Numbers{52'428'288});
  const Plan plan = listed_plan({100, 300, 50}, 2, "kind: adam, bucket_cap_mb: 0.0009765625");
  CHECK(offsets(layout_of(plan)) == Numbers{0, 128, 256 + 192});
  CHECK(piece_ends(layout_of(plan)) == Numbers{256, 512});
  CHECK_THROWS_WITH_AS(listed_plan({4'000'000'000}, 1, "kind: adam, bucket_cap_mb: 0.001"),
                       doctest::Contains("bucket_cap_mb"), InputError);
}

TEST_CASE("Megatron-core and DDP never split a tensor") {
  const Plan megatron =
      listed_plan({100, 300, 50, 700, 10}, 6, "kind: megatron, overlap_grad_reduce: true, bucket_size: 400");
  CHECK(offsets(layout_of(megatron)) == Numbers{0, 128, 768, 832, 1536});
  CHECK(piece_ends(layout_of(megatron)) == Numbers{768, 1536, 1920});
  // DDP's first bucket closes at 1 MiB, the others at the cap.
  const Plan ddp = listed_plan({1000, 512'000, 600'000, 7'000'000, 5}, 2, "kind: ddp, grad_sync_dtype: fp32");
  CHECK(piece_ends(layout_of(ddp)) == Numbers{513'000, 8'113'000, 8'113'005});
}

TEST_CASE("NeMo gives each layer fresh buckets, and the embeddings fp32 ones") {
  const Plan plan = make_plan(testing::job_from(R"(
model: {layers: 24, hidden: 2048, heads: 16, vocab: 50257, seq: 2048, vocab_multiple: 128}
cluster: {topology: dgx-a100, gpus: 32}
parallel: {tp: 2, pp: 2, sequence_parallel: true}
batch: {global: 256}
optimizer: {kind: nemo-adam, grad_sync_dtype: bf16})"),
                              8);
  const Program& program = plan.programs.front();
  std::map<DType, std::size_t> buckets;
  for (const Partition& partition : program.partitions) {
    buckets[program.buffers[partition.reduced.buffer].type] = partition.layout.pieces.size();
  }
  CHECK(buckets == std::map<DType, std::size_t>{{DType::bf16, 12}, {DType::fp32, 2}});
  const ShardLayout& layers = layout_of(plan);
  CHECK(layers.used_elements(layers.whole()) * 100 / layers.flat_elements() == 48);
  CHECK(plan.notes.warnings.at(0).find("full") != std::string::npos);
}

TEST_CASE("One MiB more halves the buckets of NeMo's 5B model") {
  for (const auto& [cap, buckets] : std::map<int, std::size_t>{{100, 8}, {400, 2}, {700, 2}, {768, 2}, {769, 1}}) {
    const Plan plan = make_plan(testing::job_from(fmt::format(R"(
model: {{layers: 24, hidden: 4096, heads: 32, vocab: 50257, seq: 2048}}
cluster: {{topology: dgx-a100, gpus: 128}}
optimizer: {{kind: nemo-adam, bucket_cap_mb: {}}})",
                                                              cap)),
                                8);
    const ShardLayout& layout = layout_of(plan);
    const auto in_next_layer = [&](const Placement& placement) {
      return plan.workload->stages.front().tensors[placement.tensor].layer == 22;
    };
    CHECK(layout.piece_at(std::ranges::find_if(layout.placements, in_next_layer)->extent.begin) == buckets);
    CHECK(plan.notes.warnings.empty() == (cap != 700 && cap != 768));
  }
}

TEST_CASE("Every trained element has exactly one owner and one local position, and a frozen one has none") {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    const Job job = testing::random_listed_job(random);
    INFO(to_json(to_value(job)));
    const Plan plan = make_plan(job, 8);
    const auto& tensors = plan.workload->stages.front().tensors;
    std::vector<std::map<std::int64_t, std::int64_t>> owned(tensors.size());
    for (const Partition& partition : plan.programs.front().partitions) {
      const ShardLayout& layout = partition.layout;
      for (int owner = 0; owner < layout.owners.size; ++owner) {
        std::int64_t local_end = 0;
        for (const Fragment& fragment : layout.fragments(layout.whole(), owner)) {
          REQUIRE(fragment.local >= local_end);
          local_end = fragment.local + fragment.elements;
          REQUIRE(owned[layout.placements[fragment.placement].tensor]
                      .emplace(fragment.tensor_offset, fragment.elements)
                      .second);
        }
        REQUIRE(local_end <= layout.local_elements());
      }
    }
    for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
      std::int64_t covered = 0;
      for (const auto& [offset, elements] : owned[tensor]) {
        REQUIRE(offset == covered);
        covered += elements;
      }
      CHECK(covered == (tensors[tensor].frozen ? 0 : tensors[tensor].elements));
      CHECK(plan.programs.front().storage[tensor].weight.elements == tensors[tensor].elements);
      CHECK(plan.programs.front().storage[tensor].gradient.exists() == !tensors[tensor].frozen);
    }
  }
}

}  // namespace
}  // namespace stepcast
