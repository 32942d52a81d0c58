#include <doctest/doctest.h>

#include "tests/support/errors.hpp"
#include "tests/support/workplace.hpp"

namespace stepcast::testing {
namespace {

/// jobs/job.yaml names jobs/mine.json, which extends base.json.
struct Project : Workplace {
  Project() {
    std::filesystem::create_directory(path() / "jobs");
    write("base.json", R"({"extends": "dgx-a100"})");
    write("jobs/mine.json", R"({"extends": "../base.json"})");
    write("jobs/job.yaml",
          "model: {layers: 2, hidden: 64, heads: 4, vocab: 128, seq: 16}\n"
          "cluster: {topology: mine.json, gpus: 2}\n");
  }
};

TEST_CASE_FIXTURE(Project, "no output replaces a cluster file or its base, however they are reached") {
  write("nccl.log", "");
  for (const std::string lost : {"jobs/mine.json", "base.json"}) {
    for (const char* command : {
             "stepcast simulate jobs/job.yaml --trace ",
             "stepcast simulate jobs/job.yaml --html ",
             "stepcast tune jobs/job.yaml -o ",
             "stepcast tune jobs/job.yaml --set cluster.topology=dgx-h100 --over cluster.topology=jobs/mine.json -o ",
             "stepcast sweep jobs/job.yaml --over batch.micro=1,2 --svg ",
             "stepcast sweep jobs/job.yaml --cluster dgx-h100 --over cluster.topology=dgx-1,jobs/mine.json --svg ",
             "stepcast simulate jobs/job.yaml --cluster '{\"extends\": \"jobs/mine.json\"}' --trace ",
             "echo '{\"extends\": \"jobs/mine.json\"}' | stepcast simulate jobs/job.yaml - --trace ",
             "stepcast topology jobs/mine.json -o ",
             "stepcast calibrate --cluster jobs/mine.json --nccl-tests nccl.log -o ",
         }) {
      INFO(command, lost);
      check_mentions(refusal(command + lost), {lost + " is also an input"});
    }
  }
}

TEST_CASE_FIXTURE(Project, "no output replaces a sourced script") {
  write("sizes.sh", "LAYERS=2\n");
  write("common.sh", "source sizes.sh\n");
  write("train.sh",
        "#!/bin/bash\n. ./common.sh\ntorchrun --nproc_per_node 2 pretrain_gpt.py --num-layers $LAYERS --hidden-size 64 "
        "--num-attention-heads 4 --seq-length 16 --vocab-size 128 --micro-batch-size 1 --bf16\n");
  check_mentions(refusal("stepcast tune train.sh --cluster dgx-a100 -o sizes.sh"), {"sizes.sh is also an input"});
}

TEST_CASE_FIXTURE(Project, "no output replaces a trace in a folder, and the refusal comes before any is parsed") {
  REQUIRE(shell("mkdir traces && stepcast simulate jobs/job.yaml --trace traces/0.json").status == 0);
  check_mentions(refusal("stepcast diagnose traces --html traces/0.json"), {"traces/0.json is also an input"});
  write("traces/0.json", R"({"traceEvents": [cut short)");
  check_mentions(refusal("stepcast diagnose traces jobs/job.yaml -o base.json"), {"base.json is also an input"});
}

TEST_CASE_FIXTURE(Project, "a link, another spelling or a redirection is the file that it leads to") {
  REQUIRE(shell("ln -s base.json soft; ln base.json hard; ln -s jobs folder; ln -s new later; touch out").status == 0);
  for (const std::string name : {"soft", "hard", "folder/../base.json", "folder/mine.json"})
    check_mentions(refusal("stepcast simulate jobs/job.yaml --trace " + name), {name + " is also an input ("});
  check_mentions(refusal("stepcast topology - -o base.json < base.json"), {"is also an input"});
  for (const std::string outputs : {"new --html new", "jobs/new --html folder/./new", "new --html later"})
    check_mentions(refusal("stepcast simulate jobs/job.yaml --trace " + outputs), {"--html", "is also --trace"});
  check_mentions(refusal("stepcast simulate jobs/job.yaml --json --trace out > out"), {"is also standard output"});
}

TEST_CASE_FIXTURE(Project, "outputs may share a device, and replace what an earlier command wrote") {
  CHECK(shell("stepcast simulate jobs/job.yaml --trace /dev/null --html /dev/null > /dev/null").status == 0);
  CHECK(shell("stepcast simulate jobs/job.yaml --trace /dev/stdout > step.json").status == 0);
  CHECK(shell("stepcast simulate jobs/job.yaml --trace step.json").status == 0);
}

}  // namespace
}  // namespace stepcast::testing
