#include <fmt/core.h>

#include "cli/commands.hpp"
#include "cli/common/cluster_input.hpp"
#include "cli/common/load.hpp"
#include "cli/common/print.hpp"
#include "sim/base/text.hpp"
#include "sim/base/units.hpp"
#include "sim/cluster/measured_sweep.hpp"
#include "sim/cost/collective_cost.hpp"

namespace stepcast::cli {
namespace {

constexpr std::int64_t most_bytes = std::int64_t{1} << 50;

Setting setting_of(const std::string& flag, const std::string& text) { return {"the value", text, {flag}}; }

std::vector<std::int64_t> sizes_of(const Arguments& arguments) {
  const std::string list = arguments.value("--bytes").value_or("4K,16K,64K,256K,1M,4M,16M,64M,256M,1G,4G");
  std::vector<std::int64_t> sizes;
  for (const std::string_view word : split(list, ',')) {
    const auto bytes = parse_bytes(trim(word));
    if (!bytes || *bytes < 0 || *bytes > most_bytes) {
      setting_of("--bytes", std::string(word)).reject("a size of at most 1024T, such as 4096, 64M or 1GB");
    }
    sizes.push_back(*bytes);
  }
  return sizes;
}

/// Rank 0's group.
RankGroup group_of(const Arguments& arguments, int ranks) {
  const auto count = [&](const std::string& flag, int most) -> std::optional<int> {
    const auto text = arguments.value(flag);
    return text ? std::optional(static_cast<int>(setting_of(flag, *text).integer(1, most))) : std::nullopt;
  };
  const int stride = count("--group-stride", ranks).value_or(1);
  const auto most = static_cast<int>(ceil_div(ranks, stride));
  return {0, count("--group-size", most).value_or(most), stride};
}

void collective(const Arguments& arguments) {
  const auto [draft, job, notes] = load_job(arguments, {.model = false});
  const Cluster cluster(job.cluster);
  const RankGroup group = group_of(arguments, cluster.ranks());
  const CommunicatorCost cost(cluster, group, job.env);
  CollectiveCall call{.op = collective_op_of(arguments),
                      .premultiplied = arguments.has("--premultiplied"),
                      .registered = arguments.has("--registered")};
  Value::List rows;
  Table table({"Size", "Time", "Bus GB/s", "Algorithm", "Protocol", "SMs", "Limited by"});
  for (const std::int64_t bytes : sizes_of(arguments)) {
    call.bytes = bytes;
    const CollectivePrice price = price_alone(cluster, cost, call);
    const double seconds = price.seconds();
    const double bus_rate =
        seconds > 0 ? static_cast<double>(bytes) * bus_factor(call.op, group.size) / seconds / 1e9 : 0;
    const std::string limit =
        price.latency_seconds > price.transfer_seconds ? "latency" : describe_limit(cluster, price);
    rows.emplace_back(Value::Object{{"bytes", bytes},
                                    {"time_us", seconds * 1e6},
                                    {"bus_gbytes_per_second", bus_rate},
                                    {"algorithm", name_of(price.algorithm)},
                                    {"protocol", name_of(price.protocol)},
                                    {"sms", price.sms},
                                    {"limited_by", limit}});
    table.add({format_bytes(bytes), format_seconds(seconds), fmt::format("{:.2f}", bus_rate),
               std::string(name_of(price.algorithm)), std::string(name_of(price.protocol)), std::to_string(price.sms),
               limit});
  }
  if (arguments.json) {
    give_json(
        arguments,
        Value::Object{{"op", name_of(call.op)}, {"ranks", group.size}, {"rows", rows}, {"warnings", notes.warnings}});
  } else {
    print_line(fmt::format("Predicted {} over {} GPU{} of {}, with nothing else running\n", name_of(call.op),
                           group.size, group.size == 1 ? "" : "s", cluster.name()));
    table.print();
  }
  give_warnings(arguments, notes);
}

}  // namespace

Command collective_command() {
  return {.name = "collective",
          .summary = "Predicts one collective over the job's GPUs",
          .example = R"(stepcast collective --cluster dgx-h100 --gpus 64 --op all_gather --bytes 1M,64M,1G
                        stepcast collective --cluster dgx-a100 --gpus 512 --group-stride 8 --set env.NCCL_ALGO=Ring)",
          .flags = {{"--op", "OP", "all_reduce (default), reduce_scatter, all_gather, alltoall, sendrecv or broadcast"},
                    {"--bytes", "B1,B2,...", "Sizes, as in the first column of nccl-tests"},
                    {"--group-size", "N", "Only so many ranks take part"},
                    {"--group-stride", "N", "Only every Nth rank takes part"},
                    {"--premultiplied", "", "The sum is pre-multiplied, or an average"},
                    {"--registered", "", "The buffers are registered with NCCL"}},
          .run = collective};
}

}  // namespace stepcast::cli
