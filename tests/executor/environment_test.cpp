#include "executor/run/environment.hpp"

#include <doctest/doctest.h>

#include <cstdlib>

#include "sim/base/text.hpp"
#include "sim/job/resolve.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/jobs.hpp"

namespace stepcast::executor {
namespace {

using namespace testing;

/// Its value, after which it is unset.
std::string take(const char* name) {
  const char* found = std::getenv(name);
  std::string value = found != nullptr ? found : "unset";
  ::unsetenv(name);
  return value;
}

TEST_CASE("the job's variables replace the environment's, and the environment's others enter the job") {
  ::setenv("NCCL_MAX_NCHANNELS", "32", 1);
  ::setenv("NCCL_NVLS_ENABLE", "0", 1);
  ::setenv("NCCL_PROTO", "Simple", 1);
  ::unsetenv("NCCL_LAUNCH_ORDER_IMPLICIT");
  JobDraft draft = draft_from("env: {NCCL_MAX_NCHANNELS: 4, NCCL_NVLS_ENABLE: 2, CUDA_DEVICE_MAX_CONNECTIONS: 1}");
  apply_environment(draft);
  CHECK(take("NCCL_MAX_NCHANNELS") == "4");
  CHECK(take("NCCL_NVLS_ENABLE") == "unset");
  CHECK(take("CUDA_DEVICE_MAX_CONNECTIONS") == "1");
  CHECK(take("NCCL_PROTO") == "Simple");
  CHECK(take("NCCL_LAUNCH_ORDER_IMPLICIT") == "1");

  Notes notes;
  CHECK(resolve(draft, notes, {.model = false, .topology = false, .gpus = false}).env.nccl_proto == "Simple");
  check_mentions(join(notes.warnings, "\n"), {"NCCL_MAX_NCHANNELS is 4", "environment's 32"});
}

}  // namespace
}  // namespace stepcast::executor
