#include "sim/cost/measured_kernels.hpp"

#include <doctest/doctest.h>

#include "sim/base/document.hpp"
#include "sim/base/errors.hpp"
#include "sim/cluster/cluster_file.hpp"
#include "sim/cost/host_cost.hpp"
#include "sim/cost/kernel_cost.hpp"

namespace stepcast {
namespace {

using doctest::Approx;

const char* const measured_file =
    R"({"extends": "dgx-h100", "measured": {"device": "H100 80GB", "interference_scale": 2,
  "kernels": [{"kernel": "gemm", "type": "bf16", "shape": [4096, 4096, 4096, 1, 2, 0], "time_ms": 0.4},
              {"kernel": "attention", "type": "bf16", "shape": [1, 8, 8, 2048, 2048, 128, 1], "time_ms": 5},
              {"kernel": "memory", "shape": [1000000000], "time_ms": 0.5},
              {"kernel": "Adam", "shape": [1000000000], "time_ms": 0.8, "spread": 0.01}]}})";

ClusterSpec spec_of(const std::string& text) { return read_cluster_spec(parse_json(text, "mine.json"), "mine.json"); }

KernelCost cost_of(const ClusterSpec& spec, Software software) {
  return {spec.gpu, {.software = software}, fitted_constants()};
}

TEST_CASE("A measured shape gets its own time, and others the correction of their neighbours") {
  const KernelCost measured = cost_of(spec_of(measured_file), Software::native);
  const KernelCost modelled = cost_of(load_cluster_spec("dgx-h100"), Software::native);
  const Gemm timed{4096, 4096, 4096};
  const Gemm other{8192, 4096, 1024};
  CHECK(measured.price(timed).seconds == Approx(0.4e-3).scale(0));
  CHECK(measured.price(other).seconds / modelled.price(other).seconds ==
        Approx(0.4e-3 / modelled.price(timed).seconds));
  CHECK(measured.price(MemoryPass{1'000'000'000}, "Adam").seconds == Approx(0.8e-3).scale(0));
  CHECK(measured.price(MemoryPass{1'000'000'000}, "never measured").seconds == Approx(0.5e-3).scale(0));
  CHECK(measured.price(TimedWork{1}).seconds == 1);
  const CollectiveLoad load{16, 2e11};
  CHECK(measured.slowdown(modelled.price(timed), load) - 1 ==
        Approx(2 * (modelled.slowdown(modelled.price(timed), load) - 1)));
}

TEST_CASE("A CPU's GEMM takes time in proportion to its arithmetic, on any edge") {
  Value file = parse_json(measured_file, "mine.json");
  file["measured"]["cpu"] = true;
  const KernelCost cost = cost_of(spec_of(to_json(file)), Software::native);
  CHECK(cost.price(Gemm{4096, 4096, 4096}).seconds == Approx(0.4e-3).scale(0));
  CHECK(cost.price(Gemm{130, 320, 4096}).seconds == Approx(0.4e-3 * 130 * 320 / 4096 / 4096).scale(0));
}

TEST_CASE("Between two measurements the nearer counts more") {
  const auto unit = [](const Work&) { return 1.0; };
  const MeasuredKernels kernels({{"memory", DType::bf16, {1000}, {2}}, {"memory", DType::bf16, {1'000'000}, {8}}},
                                unit);
  CHECK(kernels.factor(MemoryPass{31'623}, "") == Approx(4).epsilon(0.01));
  CHECK(kernels.factor(MemoryPass{2000}, "") == Approx(2).epsilon(0.01));
  CHECK(kernels.factor(Gemm{1, 1, 1}, "") == 1);
}

TEST_CASE("A framework takes neither the executor's attention nor its optimizer kernels from a calibration") {
  const KernelCost measured = cost_of(spec_of(measured_file), Software::te_2024);
  const KernelCost modelled = cost_of(load_cluster_spec("dgx-h100"), Software::te_2024);
  const Attention attention{1, 8, 8, 2048, 2048, 128, DType::bf16, true};
  CHECK(measured.price(attention).seconds == modelled.price(attention).seconds);
  CHECK(measured.price(MemoryPass{1'000'000'000}, "Adam").seconds == measured.price(MemoryPass{1'000'000'000}).seconds);
}

TEST_CASE("A library's call costs the host its own measured time, or a plain launch's where there is none") {
  const auto host_us = [](const std::string& keys, const Work& work) {
    const ClusterSpec spec =
        spec_of(R"({"extends": "dgx-h100", "measured": {"device": "H100 80GB", "launch_us": 3)" + keys + "}}");
    const HostCost cost({.software = Software::native}, fitted_constants(), spec.gpu.calibration.get());
    return 1e6 * cost.seconds({.body = Kernel{work}});
  };
  const std::string calls = R"(, "gemm_launch_us": 7, "attention_launch_us": 20)";
  CHECK(host_us(calls, MemoryPass{100, 2}) == Approx(6));
  CHECK(host_us(calls, Gemm{}) == Approx(7));
  CHECK(host_us(calls, Attention{}) == Approx(20));
  CHECK(host_us("", Gemm{}) == Approx(3));
}

TEST_CASE("In a graph each launch is shorter by the measured saving") {
  Value file = parse_json(measured_file, "mine.json");
  file["measured"]["graph_saving_us"] = 2;
  const ClusterSpec spec = spec_of(to_json(file));
  const KernelCost replayed(spec.gpu, {.cuda_graphs = true, .software = Software::native}, fitted_constants());
  const KernelCost plain = cost_of(spec, Software::native);
  const MemoryPass pass{3'000'000'000, 3};
  CHECK(1e6 * (plain.price(pass).seconds - replayed.price(pass).seconds) == Approx(6));
  CHECK(replayed.price(TimedWork{1}).seconds == 1);
}

TEST_CASE("Measurements survive a cluster file, and hold only for their own device") {
  const Value written = to_cluster_file(spec_of(measured_file));
  CHECK(to_cluster_file(spec_of(to_json(written))).at("measured") == written.at("measured"));
  CHECK(written.at("measured.kernels.3.spread").number() == 0.01);
  Value other = written;
  other["gpu"]["name"] = "another";
  CHECK(spec_of(to_json(other)).gpu.calibration == nullptr);
  CHECK_THROWS_WITH_AS(spec_of(R"({"extends": "dgx-h100", "measured": {"kernels": [{"kernel": "gemm"}]}})"),
                       doctest::Contains("time_ms"), InputError);
}

}  // namespace
}  // namespace stepcast
