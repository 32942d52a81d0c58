#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <cstdio>
#include <cstdlib>

#include "executor/network/mpi_network.hpp"
#include "executor/network/thread_network.hpp"
#include "executor/run/backend.hpp"
#include "tests/gpu/world.hpp"
#include "tests/support/paths.hpp"

namespace stepcast::testing {

std::unique_ptr<executor::Network> join_world() {
  constexpr double timeout_seconds = 120;
  return executor::mpi_is_running() ? executor::make_mpi_network(timeout_seconds) : executor::make_lone_network();
}

const std::filesystem::path& shared_folder() {
  static const ScratchFolder own;
  static const std::filesystem::path of_first_rank = executor::broadcast(*join_world(), own.path().string());
  return of_first_rank;
}

}  // namespace stepcast::testing

int main(int argc, char** argv) {
  using namespace stepcast::executor;
  constexpr int skipped_status = 77;
  if (const auto reason = why_no_cuda()) {
    std::printf("skipped: %s\n", reason->c_str());
    return skipped_status;
  }
  if (std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr || std::getenv("PMI_SIZE") != nullptr) start_mpi();
  stepcast::testing::shared_folder();
  const int status = doctest::Context(argc, argv).run();
  if (status == 0 && mpi_is_running()) finish_mpi();
  return status;
}
