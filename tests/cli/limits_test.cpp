#include <doctest/doctest.h>

#include "tests/support/errors.hpp"
#include "tests/support/paths.hpp"
#include "tests/support/process.hpp"

namespace stepcast::testing {
namespace {

void check_refused(const std::string& example, const std::string& flags, std::string_view limit) {
  const ScratchFolder folder;
  const Finished done =
      run_process("bash", {"-c", R"(cd "$2"; ulimit -v 800000; exec "$0" simulate "$1" )" + flags,
                           build_folder() / "stepcast", source_folder() / "examples" / example, folder.path()});
  CHECK(done.status == 2);
  check_mentions(done.err, {limit});
}

TEST_CASE("a job with too many operations is refused before it takes much memory") {
  check_refused("gpt-175b.yaml", "--gpus 64 batch.global=1048576", "limit of 1048576");
  check_refused("gpt-175b.yaml", "--all-ranks --trace t.json", "limit of 8,000,000");
  check_refused("bert-large.yaml", "--gpus 1048576 --all-ranks", "limit of 131,072 ranks");
  check_refused("bert-large.yaml", "--gpus 8 batch.global=6400000 optimizer.kind=fsdp", "limit of 4,000,000");
  check_refused("bert-large.yaml", "optimizer.dwu_num_blocks=1024 optimizer.dwu_num_chunks=1024", "limit of 4,000,000");
  check_refused("bert-large.yaml",
                "--gpus 8 batch.global=6400000 model.layers=4096 training.recompute=full "
                "training.recompute_method=uniform training.recompute_layers=2",
                "8,000,000 runs of layers");
}

}  // namespace
}  // namespace stepcast::testing
