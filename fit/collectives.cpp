#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>

#include "fit/fits.hpp"
#include "fit/published_sweeps.hpp"
#include "sim/base/document.hpp"
#include "sim/base/files.hpp"

namespace stepcast::fit {
namespace {

using Filter = std::function<bool(const PublishedSweep&)>;

PublishedSweeps only(PublishedSweeps sweeps, const Filter& wanted) {
  std::erase_if(sweeps, std::not_fn(wanted));
  return sweeps;
}

BenchmarkErrors mean_of(const std::vector<BenchmarkErrors>& all) {
  const auto mean = [&](std::optional<double> BenchmarkErrors::* part) -> std::optional<double> {
    double sum = 0;
    int count = 0;
    for (const BenchmarkErrors& errors : all) {
      sum += (errors.*part).value_or(0);
      count += errors.*part ? 1 : 0;
    }
    return count > 0 ? std::optional(sum / count) : std::nullopt;
  };
  return {mean(&BenchmarkErrors::large), mean(&BenchmarkErrors::small)};
}

BenchmarkErrors mean_errors(const PublishedSweeps& sweeps) {
  std::vector<BenchmarkErrors> all;
  for (const PublishedSweep& sweep : sweeps) all.push_back(errors_of(sweep.benchmark));
  return mean_of(all);
}

std::string shown(const BenchmarkErrors& errors) {
  const auto percent = [](std::optional<double> error) { return error ? fmt::format("{:.1f}%", 100 * *error) : "-"; };
  return fmt::format("{:>7} {:>7}", percent(errors.large), percent(errors.small));
}

void list_rows(const PublishedSweeps& sweeps) {
  for (const auto& [id, family, benchmark] : sweeps) {
    fmt::print("{:<28} {}  ", id, shown(errors_of(benchmark)));
    const std::vector<double> predicted = predict_us(benchmark);
    for (std::size_t row = 0; row < predicted.size(); ++row) {
      fmt::print(" {:+.0f}", 100 * (predicted[row] / benchmark.rows[row].time_us - 1));
    }
    fmt::print("\n");
  }
}

/// A family's sweeps on presets that were fitted without them.
using LeftOut = std::map<std::string, PublishedSweeps>;

LeftOut report_families(const PublishedSweeps& shipped, const PublishedSweeps& fitted, bool refits) {
  std::map<std::string, int> families;
  for (const PublishedSweep& sweep : shipped) ++families[sweep.family];
  fmt::print("\nMedian error of a sweep, from 1 MiB and below, averaged over each family\n\n{:<16} {:>6} {:>15}",
             "Family", "Sweeps", "Shipped");
  fmt::print("{}\n", refits ? fmt::format(" {:>15} {:>15}", "Fitted", "Left out") : "");
  LeftOut left_out;
  std::vector<std::vector<BenchmarkErrors>> columns(refits ? 3 : 1);
  for (const auto& [family, count] : families) {
    const Filter belongs = [name = family](const PublishedSweep& sweep) { return sweep.family == name; };
    columns[0].push_back(mean_errors(only(shipped, belongs)));
    if (refits) {
      left_out[family] = with_constants(only(shipped, belongs), fit_presets(only(shipped, std::not_fn(belongs))));
      columns[1].push_back(mean_errors(only(fitted, belongs)));
      columns[2].push_back(mean_errors(left_out[family]));
    }
    fmt::print("{:<16} {:>6}", family, count);
    for (const auto& column : columns) fmt::print(" {}", shown(column.back()));
    fmt::print("\n");
  }
  fmt::print("{:<16} {:>6}", "Mean", shipped.size());
  for (const auto& column : columns) fmt::print(" {}", shown(mean_of(column)));
  fmt::print("\n");
  return left_out;
}

/// How well a machine's other sweeps predict one that it did not publish.
void report_sweeps_left_out(const PublishedSweeps& sweeps, bool lists_rows) {
  std::vector<BenchmarkErrors> all;
  for (const PublishedSweep& sweep : sweeps) {
    const ClusterChoice& choice = sweep.benchmark.choice;
    const PublishedSweeps others = only(sweeps, [&](const PublishedSweep& other) { return other.id != sweep.id; });
    if (choice.gpus == choice.gpus_per_node) continue;
    const PublishedSweeps predicted = with_constants({sweep}, fit_presets(others));
    if (lists_rows) list_rows(predicted);
    all.push_back(errors_of(predicted.front().benchmark));
  }
  fmt::print("\nEach of the {} sweeps over several nodes left out by itself: {}\n", all.size(), shown(mean_of(all)));
}

/// What `stepcast calibrate` gains on the sweeps that it was not given.
void report_calibration(std::string_view label, const PublishedSweeps& family, const Filter& given) {
  PublishedSweeps rest = only(family, std::not_fn(given));
  const BenchmarkErrors before = mean_errors(rest);

  std::map<std::string, std::vector<Benchmark>> by_preset;
  for (const PublishedSweep& sweep : only(family, given))
    by_preset[sweep.benchmark.choice.topology].push_back(sweep.benchmark);
  for (const auto& [preset, benchmarks] : by_preset) {
    const NcclConstants constants = fit_constants(benchmarks);
    for (PublishedSweep& sweep : rest) {
      if (sweep.benchmark.choice.topology == preset) sweep.benchmark.spec.nccl = constants;
    }
  }

  fmt::print("{:<44} {:>6} {} {}\n", label, rest.size(), shown(before), shown(mean_errors(rest)));
}

void report_calibrations(const LeftOut& left_out) {
  fmt::print("\nError on a family's other sweeps, from presets fitted without it\n\n{:<44} {:>6} {:>15} {:>15}\n",
             "Calibrated on", "Others", "Preset", "Calibrated");
  const auto on_nodes = [](int one, int other) {
    return [=](const PublishedSweep& sweep) {
      const int nodes = sweep.benchmark.choice.gpus / sweep.benchmark.choice.gpus_per_node;
      return nodes == one || nodes == other;
    };
  };
  report_calibration("xxrjun-h100, all-reduce", left_out.at("xxrjun-h100"),
                     [](const PublishedSweep& sweep) { return sweep.benchmark.op == CollectiveOp::all_reduce; });
  const auto v100 =
      only(left_out.at("abci"), [](const PublishedSweep& sweep) { return sweep.id.starts_with("abci-v100"); });
  report_calibration("abci (V100), 1 and 2 nodes", v100, on_nodes(1, 2));
  report_calibration("abci (V100), 1 and 4 nodes", v100, on_nodes(1, 4));
  report_calibration("abci (V100), 2 and 4 nodes", v100, on_nodes(2, 4));
  report_calibration("alps-gh200, 1 and 2 nodes", left_out.at("alps-gh200"), on_nodes(1, 2));
  report_calibration("alps-gh200, 1 and 64 nodes", left_out.at("alps-gh200"), on_nodes(1, 64));
}

}  // namespace

void fit_collectives(const Request& request) {
  const PublishedSweeps shipped = read_published_sweeps(request.data);
  PublishedSweeps fitted = shipped;
  if (request.refits) {
    const Value constants = fit_presets(shipped);
    fitted = with_constants(shipped, constants);
    if (request.writes) write_file(request.data / "../topologies/fitted/nccl.json", to_json(constants, 2) + "\n");
  }
  if (request.lists_rows) list_rows(fitted);
  std::fflush(stdout);
  const LeftOut left_out = report_families(shipped, fitted, request.refits);
  if (request.refits) {
    report_sweeps_left_out(shipped, request.lists_rows);
    report_calibrations(left_out);
  }
  fmt::print("\n");
}

}  // namespace stepcast::fit
