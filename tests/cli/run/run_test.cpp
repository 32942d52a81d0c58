#include <doctest/doctest.h>

#include <cmath>

#include "sim/base/document.hpp"
#include "sim/base/files.hpp"
#include "sim/base/text.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/paths.hpp"
#include "tests/support/process.hpp"

namespace stepcast {
namespace {

using namespace testing;

constexpr const char* small_model = "model: {layers: 2, hidden: 32, heads: 4, vocab: 100, seq: 16}\n";

TEST_CASE("bad flags and files exit 2 with one message, before any rank starts") {
  const ScratchFolder scratch;
  const std::string job = scratch.write("job.yaml", small_model);
  const auto refusal = [&](std::vector<std::string> flags) {
    flags.insert(flags.begin(), {"run", job, "--backend", "cpu"});
    const Finished finished = run_stepcast(flags);
    CHECK(finished.status == 2);
    CHECK(finished.out == "");
    CHECK(finished.err.find("error:") == finished.err.rfind("error:"));
    return finished.err;
  };
  check_mentions(refusal({"--ranks", "0"}), {"--ranks", "1"});
  check_mentions(refusal({"--steps", "many"}), {"--steps", "many"});
  check_mentions(refusal({"--weights", job}), {"job.yaml: is no safetensors file"});
  check_mentions(refusal({"--weights", job, "--resume", job}), {"leave one out"});
  check_mentions(refusal({"--save", scratch.path() / "no" / "folder"}), {"cannot be written"});
  check_mentions(refusal({"--save", job}), {"job.yaml"});
  check_mentions(refusal({"--resume", job + ".old", "--trace", job + ".old"}),
                 {"--trace", "--resume", "would be lost"});
  CHECK(read_text_file(job) == small_model);
}

TEST_CASE("without a GPU, the cuda back end exits 3 and says so") {
  const ScratchFolder scratch;
  const Finished finished = run_process("env", {"CUDA_VISIBLE_DEVICES=", build_folder() / "stepcast", "run",
                                                scratch.write("job.yaml", small_model), "--backend", "cuda"});
  CHECK(finished.status == 3);
  check_mentions(finished.err, {"use the cpu back end"});
}

TEST_CASE("a run that skips every step exits 1") {
  const ScratchFolder scratch;
  const Finished finished = run_stepcast({"run", scratch.write("job.yaml", small_model), "--backend", "cpu", "--set",
                                          "training={precision: fp16, loss_scale: 1e12}"});
  CHECK(finished.status == 1);
  check_mentions(finished.out, {"10 skipped"});
  check_mentions(finished.err, {"every step was skipped", "training.loss_scale"});
}

TEST_CASE("the job's env replaces the shell's, and validate predicts with the rest of the shell's") {
  const ScratchFolder scratch;
  const std::string job = scratch.write("job.yaml", std::string(small_model) + "env: {NCCL_MAX_NCHANNELS: 4}");
  const std::string program = build_folder() / "stepcast";
  const Finished replaced = run_process("env", {"NCCL_MAX_NCHANNELS=32", program, "run", job, "--backend", "cpu"});
  CHECK(replaced.status == 0);
  check_mentions(replaced.err, {"NCCL_MAX_NCHANNELS is 4"});
  const Finished adopted =
      run_process("env", {"CUDA_DEVICE_MAX_CONNECTIONS=none", program, "validate", job, "--cluster", "dgx-a100",
                          "--backend", "cpu", "--trace", scratch.path() / "trace.json"});
  CHECK(adopted.status == 2);
  check_mentions(adopted.err, {"the environment", "CUDA_DEVICE_MAX_CONNECTIONS"});
}

#ifdef STEPCAST_HAS_MPI

TEST_CASE("in the shell of srun --pty, --ranks says how many ranks run") {
  const ScratchFolder scratch;
  const std::string job = scratch.write("job.yaml", small_model);
  for (const int ranks : {1, 2}) {
    const Finished finished = run_process(
        "env", {"SLURM_STEP_NUM_TASKS=8", "PMI_SIZE=8", "SLURM_PTY_PORT=1", build_folder() / "stepcast", "run", job,
                "--backend", "cpu", "--ranks", std::to_string(ranks), "--steps", "1", "--json"});
    CHECK(finished.json().at("ranks").number() == ranks);
  }
}

TEST_CASE("a file tuned for 64 GPUs runs unchanged on 4 CPU ranks, and leaves a trace of each") {
  const ScratchFolder scratch;
  const std::string best = scratch.path() / "best.json";
  const std::string trace = scratch.path() / "trace.json";
  REQUIRE(run_stepcast({"tune", scratch.write("job.yaml", small_model), "--cluster", "dgx-a100", "--gpus", "64",
                        "--set", "optimizer.kind=lamb", "-o", best})
              .status == 0);
  const Finished finished =
      run_stepcast({"run", best, "--backend", "cpu", "--ranks", "4", "--steps", "2", "--trace", trace, "--json"});
  const Value report = finished.json();
  CHECK(report.at("ranks").number() == 4);
  CHECK(report.at("skipped_steps").number() == 0);
  CHECK(report.at("step_seconds").number() > 0);
  check_mentions(finished.err, {"64 GPUs", "4 ranks"});
  check_mentions(to_json(parse_json(read_text_file(trace), trace).at("traceEvents")),
                 {"rank 3 (measured)", "LAMB apply", "gradients"});
}

std::vector<double> losses_of(int ranks) {
  const Finished finished =
      run_process(STEPCAST_MPIEXEC,
                  {"-n", std::to_string(ranks), build_folder() / "train-spirals", "optimizer.bucket_cap_mb=0.001"});
  std::vector<double> losses;
  for (const std::string_view line : split(trim(finished.out), '\n')) {
    losses.push_back(parse_number(line.substr(line.find("loss ") + 5, 6)).value());
  }
  return losses;
}

TEST_CASE("the example's loss falls on three ranks as it does on one") {
  const std::vector<double> alone = losses_of(1);
  const std::vector<double> together = losses_of(3);
  REQUIRE(together.size() == alone.size());
  CHECK(alone.back() < alone.front() / 50);
  for (std::size_t at = 0; at < alone.size(); ++at) CHECK(std::abs(together[at] - alone[at]) < 1e-3);
}

#endif

}  // namespace
}  // namespace stepcast
