// The files in stored/0.1.0 were written by that release. Never regenerate them.

#include <doctest/doctest.h>

#include <cstring>
#include <fstream>
#include <iterator>

#include "sim/base/document.hpp"
#include "sim/base/files.hpp"
#include "tests/support/paths.hpp"
#include "tests/support/process.hpp"

namespace stepcast {
namespace {

using namespace testing;

std::string released(const std::string& name) { return source_folder() / "tests/cli/stored/0.1.0" / name; }

Value json_in(const std::string& path) { return parse_json(read_text_file(path), path); }

void check_holds_all(const Value& read, const Value& stored) {
  const auto* members = stored.get_if<Value::Object>();
  if (members == nullptr) {
    const bool is_number = stored.get_if<double>() != nullptr;
    CHECK((is_number ? read.number() == stored.number() : read == stored));
    return;
  }
  for (const Member& member : *members) {
    INFO(member.key);
    check_holds_all(read.at(member.key), member.value);
  }
}

struct Checkpoint {
  explicit Checkpoint(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    const std::string bytes(std::istreambuf_iterator<char>(file), {});
    std::uint64_t length = 0;
    REQUIRE(bytes.size() > sizeof length);
    std::memcpy(&length, bytes.data(), sizeof length);
    header = parse_json(bytes.substr(sizeof length, length), path);
    data = bytes.substr(sizeof length + length);
  }

  /// The bytes of the tensor that a member of the header describes.
  std::string bytes_of(const Value& entry) const {
    const auto begin = static_cast<std::size_t>(entry.at("data_offsets.0").number());
    return data.substr(begin, static_cast<std::size_t>(entry.at("data_offsets.1").number()) - begin);
  }

  Value header;
  std::string data;
};

TEST_CASE("every key of a released job file keeps its value") {
  for (const char* name : {"job.yaml", "tuned-job.json"}) {
    const std::string path = released(name);
    Value stored = parse_yaml(read_text_file(path), path);
    const Value read = run_stepcast({"explain", path, "--json"}).json().at("job");
    stored["version"] = read.at("version");
    check_holds_all(read, stored);
    CHECK(run_stepcast({"simulate", path, "--json"}).json().at("step_seconds").number() > 0);
  }
}

TEST_CASE("every constant of a released cluster file keeps its value") {
  const std::string path = released("calibrated-cluster.json");
  const Value read = run_stepcast({"topology", path, "--json"}).json().at("cluster");
  for (const char* key : {"name", "description", "sources", "nccl"})
    check_holds_all(read.at(key), json_in(path).at(key));
  CHECK(read.at("gpu.sms").number() == 132);
}

TEST_CASE("a released trace keeps its kernels and its step time") {
  const Value read = run_stepcast({"diagnose", released("trace.json"), "--json"}).json().at("ranks.0");
  CHECK(read.at("kernels").number() == 69);
  CHECK(read.at("nccl_kernels").number() == 19);
  CHECK(read.at("step_seconds").number() * 1e6 == doctest::Approx(504.170169));
}

TEST_CASE("a released checkpoint is saved again with all its bits and counters, and trains on") {
  const ScratchFolder scratch;
  const std::string again = scratch.path() / "again.safetensors";
  const auto resume = [&](const char* steps) {
    return run_stepcast({"run", released("job.yaml"), "--backend", "cpu", "--steps", steps, "--resume",
                         released("step5.safetensors"), "--save", again, "--json"})
        .json();
  };
  CHECK(resume("0").at("first_step").number() == 5);
  const Checkpoint stored(released("step5.safetensors"));
  const Checkpoint saved(again);
  for (const char* counter : {"steps", "updates", "loss_scale", "clean_steps"})
    CHECK(saved.header.at("__metadata__").at(counter) == stored.header.at("__metadata__").at(counter));
  for (const Member& member : *stored.header.get_if<Value::Object>()) {
    if (member.key == "__metadata__") continue;
    INFO(member.key);
    REQUIRE(saved.header.find(member.key) != nullptr);
    CHECK((saved.bytes_of(*saved.header.find(member.key)) == stored.bytes_of(member.value)));
  }
  CHECK(resume("2").at("skipped_steps").number() == 0);
}

}  // namespace
}  // namespace stepcast
