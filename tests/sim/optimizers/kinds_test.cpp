#include "sim/optimizers/kinds.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include "sim/base/files.hpp"
#include "sim/base/text.hpp"
#include "sim/engine/simulator.hpp"
#include "sim/job/options.hpp"
#include "sim/job/resolve.hpp"
#include "sim/plan/builder/steps.hpp"
#include "sim/plan/builder/storage.hpp"
#include "sim/plan/check.hpp"
#include "sim/plan/planner.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/jobs.hpp"
#include "tests/support/paths.hpp"
#include "tuner/tuner.hpp"

namespace stepcast::testing {
namespace {

/// SGD on whole replicas, whose gradients are all-reduced in slices after the backward pass.
struct ToyOptions {
  int slices = 1;
  bool waits = true;  ///< Without it the update races with the reduction.
};

void plan_toy(ProgramBuilder& builder) {
  const auto& options = builder.job().optimizer.as<ToyOptions>();
  Partition& partition = builder.program().partitions.emplace_back(Partition{.master_format = MasterFormat::absent});
  ShardLayout& layout = partition.layout;
  std::int64_t end = 0;
  for (const int tensor : trained_tensors(builder)) {
    layout.placements.push_back({tensor, {end, end + builder.tensors()[tensor].elements}});
    end = layout.placements.back().extent.end;
  }
  for (int slice = 0; slice < options.slices; ++slice) {
    layout.pieces.push_back({end * slice / options.slices, end * (slice + 1) / options.slices});
  }
  partition.reduced = allocate_view(builder, layout, Order::flat, {"gradients", MemoryItem::gradients});
  partition.outgoing = allocate_view(builder, layout, Order::flat, {"weights", MemoryItem::weights});
  alias_gradients(builder, layout, partition.reduced);
  alias_weights(builder, layout, partition.outgoing);

  issue_schedule(builder, {});
  const ProcessGroup replicas = builder.group("toy", builder.workload().replicas);
  for (const Extent slice : layout.pieces) {
    const EventId done = builder.launch(replicas, main_stream, {.name = "gradients", .purpose = Purpose::gradient_sync},
                                        replicas.all_reduce(span_of(partition.reduced, slice), Reduction::average));
    if (options.waits) builder.wait(main_stream, done);
  }
  const Range control = allocate_update_control(builder);
  begin_update(builder, {.squares = sum_gradient_squares(builder, main_stream, ProcessGroup()), .control = control}, 1);
  builder.kernels().sgd({.control = control});
}

rules::Verdict check_toy(const Job& job, int /*gpus_per_node*/) {
  if (job.optimizer.as<ToyOptions>().slices != 13) return {};
  return rules::broken({"optimizer.slices"}, "optimizer.slices must not be 13");
}

struct WithToy {
  OptimizerDescriptor toy{
      .name = "toy",
      .options = AnyOptions(ToyOptions{}),
      .keys = {{"slices", fields::integer(option<&ToyOptions::slices>, 1, 64), "All-reduces in a step"},
               {"waits", fields::flag(option<&ToyOptions::waits>), "The update waits for them"}},
      .check = check_toy,
      .plan = plan_toy,
      .axes = [](const Job&, int) { return std::vector<Axis>{{"optimizer.slices", {1, 4, 13, 64}}}; }};
  KeyTable keys{joined(built_in_keys().kinds(), {&toy})};
  Notes notes;

  Job job_with(const Assignments& settings) {
    JobDraft draft = draft_from(R"(
model: {tensors: [{name: a, elements: 100000, backward_us: 50}, {name: b, elements: 300000, backward_us: 50}]}
cluster: {topology: dgx-a100, gpus: 16}
training: {precision: fp32})");
    draft.keys = &keys;
    draft.set("optimizer.kind", "toy", {"the test"});
    for (const Member& setting : settings) draft.set(setting.key, setting.value, {"the test"});
    return resolve(draft, notes);
  }
};

TEST_CASE_FIXTURE(WithToy, "a new kind has keys and rules of its own, which other tables do not know") {
  const Job job = job_with({{"optimizer.slices", 4}, {"optimizer.full_ar", true}});
  CHECK(to_value(job).at("optimizer.kind") == "toy");
  CHECK(to_value(job).at("optimizer.slices") == 4);
  check_mentions(notes.warnings, {"optimizer.full_ar", "only to optimizer.kind lamb"});
  check_mentions(input_error_of([&] { job_with({{"optimizer.slices", 13}}); }), {"must not be 13"});
  check_mentions(input_error_of([&] { job_with({{"optimizer.slice", 2}}); }), {"did you mean optimizer.slices?"});
  check_mentions(input_error_of([] { job_from("optimizer: {kind: toy}"); }), {"must be one of"});
}

TEST_CASE_FIXTURE(WithToy, "a new kind is checked, simulated and tuned") {
  const Job sliced = job_with({{"optimizer.slices", 64}});
  CHECK_NOTHROW(check_plan(make_plan(sliced, 8), default_queue_count));
  CHECK(find_race(make_plan(job_with({{"optimizer.waits", false}}), 8)));

  const Cluster cluster(sliced.cluster);
  CHECK(predict_step(sliced, cluster).seconds > 2 * predict_step(job_with({}), cluster).seconds);
  const Job best = Tuner(sliced, cluster).tune().best.job;
  CHECK(best.optimizer.kind == &toy);
  CHECK(best.optimizer.as<ToyOptions>().slices == 1);
}

TEST_CASE("only the optimizers' folders and the frameworks' tables name a kind") {
  std::vector<std::string> marks{"#include \"sim/optimizers/"};
  for (const OptimizerDescriptor* kind : built_in_keys().kinds()) {
    marks.push_back(fmt::format("kind: {}", kind->name));
    // These two are also a value of other keys, and a part of the reports.
    if (kind->name != "none" && kind->name != "sparse") marks.push_back(fmt::format("\"{}\"", kind->name));
  }
  int files = 0;
  for (const char* folder : {"sim", "tuner", "executor", "cli", "api", "fit", "viewer"}) {
    for (const auto& entry : std::filesystem::recursive_directory_iterator(source_folder() / folder)) {
      const std::string path = entry.path().lexically_relative(source_folder()).string();
      if (!entry.is_regular_file() || path.starts_with("sim/optimizers/") || path.starts_with("sim/formats/")) continue;
      std::string text;
      const std::string whole = read_text_file(entry.path());
      for (const std::string_view line : split(whole, '\n')) {
        // Megatron is also the name of a framework, by which a job's release is chosen.
        if (!contains(line, "framework == \"")) text += line;
      }
      const auto mark = std::ranges::find_if(marks, [&](const std::string& one) { return contains(text, one); });
      if (mark != marks.end()) FAIL_CHECK(path << " has " << *mark);
      ++files;
    }
  }
  CHECK(files > 100);
}

}  // namespace
}  // namespace stepcast::testing
