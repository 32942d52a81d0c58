// random-advice FILE CLUSTER COUNT prints, as JSON, that many random jobs of the tuner's space with the advice for
// each. The tuner's own winners are too much alike to meet every rule of a framework.

#include <fmt/core.h>

#include <cstdio>
#include <exception>
#include <string>
#include <vector>

#include "sim/base/document.hpp"
#include "sim/formats/job_inputs.hpp"
#include "sim/job/options.hpp"
#include "sim/job/resolve.hpp"
#include "tests/tuner/random_change.hpp"

namespace stepcast::testing {
namespace {

Value random_advice(const std::string& path, const std::string& cluster, int count) {
  const JobDraft draft = read_job_inputs(std::vector{path}, {}, cluster);
  Notes notes;
  const Job own = resolve(draft, notes);
  const Space space(own, Cluster(own.cluster), widest_request(draft, own));
  std::mt19937 random(count);
  Value::List all;
  for (int index = 0; index < count; ++index) {
    const Job job = random_change(space, random);
    const FrameworkChange change = framework_change(draft, own, job);
    const Value paste = Value::Object{
        {"add", change.add}, {"remove", change.remove}, {"exports", change.exports}, {"others", change.others}};
    all.emplace_back(Value::Object{{"job", to_value(job)}, {"paste", paste}});
  }
  return all;
}

}  // namespace
}  // namespace stepcast::testing

int main(int count, char** words) try {
  const std::vector<std::string> arguments(words + 1, words + count);
  const stepcast::Value advice =
      stepcast::testing::random_advice(arguments.at(0), arguments.at(1), std::stoi(arguments.at(2)));
  fmt::print("{}\n", stepcast::to_json(advice));
  return 0;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 2;
}
