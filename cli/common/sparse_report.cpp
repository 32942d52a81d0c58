#include "cli/common/sparse_report.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "cli/common/print.hpp"
#include "sim/analysis/dense_rival.hpp"
#include "sim/base/units.hpp"
#include "sim/plan/sparse/layout.hpp"
#include "sim/plan/sparse/traffic.hpp"
#include "sim/timeline/phases.hpp"

namespace stepcast::cli {
namespace {

constexpr std::size_t most_groups_printed = 12;

DType weights_type(const Program& program) { return program.buffers[program.partitions.front().outgoing.buffer].type; }

const std::string& model_type_of(const Value& report) { return *report.at("model_type").get_if<std::string>(); }

void print_bytes(const Value& report, std::string_view key, std::string_view when) {
  const Value* found = report.find(key);
  const double dense = report.at("model_type_dense_bytes").number();
  if (found == nullptr || dense == 0) return;
  print_line(fmt::format("  A rank receives {} a step {}: {:.3g}% of a dense all-reduce's {} in {}",
                         format_bytes(std::llround(found->number())), when, 100 * found->number() / dense,
                         format_bytes(std::llround(dense)), model_type_of(report)));
}

std::string text_of(const Value& value) {
  const auto* whole = value.get_if<std::int64_t>();
  return whole != nullptr ? format_count(*whole) : value.is_null() ? "-" : fmt::format("{:.4g}", value.number());
}

/// A column for each of a group's figures, and then for each phase.
void print_groups(const Value::List& groups) {
  Table::Row headings{"Group"};
  std::vector<Table::Row> rows;
  for (const Value& group : std::span(groups).first(std::min(groups.size(), most_groups_printed))) {
    Table::Row& row = rows.emplace_back(1, std::to_string(rows.size()));
    const auto put = [&](const std::string& heading, std::string text) {
      const auto column = static_cast<std::size_t>(std::ranges::find(headings, heading) - headings.begin());
      if (column == headings.size()) headings.push_back(heading);
      row.resize(std::max(row.size(), column + 1));
      row[column] = std::move(text);
    };
    for (const auto& [name, value] : *group.get_if<Value::Object>()) {
      if (name != "phases") put(name, text_of(value));
    }
    for (const auto& [name, value] : *group.at("phases").get_if<Value::Object>())
      put(name, format_seconds(value.number()));
  }
  Table table(headings);
  for (Table::Row& row : rows) {
    row.resize(headings.size());
    table.add(std::move(row));
  }
  table.print();
  if (groups.size() > rows.size())
    print_line(fmt::format("  ({} more groups; --json has all)", groups.size() - rows.size()));
}

}  // namespace

Value sparse_json(const Plan& plan, const Timeline& timeline) {
  const SparseLayout& layout = *plan.programs.front().sparse;
  const SparseTraffic traffic = sparse_traffic(plan.programs.front());
  std::vector<Phases> phases = phases_on(timeline, sparse_stream_name);
  phases.resize(layout.groups.size());
  const DType model_type = weights_type(plan.programs.front());
  Value::List groups;
  for (const SparseGroup& group : layout.groups) {
    Value times = Value::Object();
    for (const PhaseTime& phase : phases[groups.size()]) times[phase.name] = phase.seconds;
    const bool selects = layout.scheme().selector != SparseSelector::none;
    groups.emplace_back(
        Value::Object{{"elements", group.elements},
                      {"k", selects ? top_count(group.elements, layout.options.density) : group.elements},
                      {"phases", std::move(times)}});
  }
  return Value::Object{{"scheme", layout.scheme().name},
                       {"expected_bytes", traffic.mean_bytes},
                       {"critical_path_bytes", traffic.critical_bytes},
                       {"dense_bytes", traffic.dense_bytes},
                       {"model_type", name_of(model_type)},
                       {"model_type_dense_bytes", traffic.dense_bytes / 4 * static_cast<double>(bytes_of(model_type))},
                       {"groups", std::move(groups)}};
}

Value predicted_sparse_json(const Job& job, const Cluster& cluster, const Plan& plan, const Timeline& timeline) {
  Value report = sparse_json(plan, timeline);
  report["dense_step_seconds"] = dense_step_seconds(job, cluster);
  return report;
}

void print_sparse(const Value& report, double step_seconds) {
  print_line(fmt::format("\nReduction by {}:", *report.at("scheme").get_if<std::string>()));
  print_bytes(report, "received_bytes", "in this run");
  print_bytes(report, "expected_bytes", "in the settled state, as predicted");
  if (const Value* warmup = report.find("warmup_steps"); warmup != nullptr && warmup->number() > 0) {
    print_line(fmt::format("  {} of this run's steps were the dense warm-up; optimizer.warmup_steps sets it",
                           text_of(*warmup)));
  }
  if (const Value* dense = report.find("dense_step_seconds")) {
    print_line(fmt::format("  With a dense all-reduce in {} a step takes {}, {:.2f} times as long",
                           model_type_of(report), format_seconds(dense->number()), dense->number() / step_seconds));
  }
  print_groups(*report.at("groups").get_if<Value::List>());
}

}  // namespace stepcast::cli
