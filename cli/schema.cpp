#include "sim/job/schema.hpp"

#include "cli/commands.hpp"
#include "cli/common/print.hpp"
#include "sim/base/errors.hpp"
#include "sim/cluster/cluster_file.hpp"
#include "sim/job/keys.hpp"

namespace stepcast::cli {
namespace {

Value cluster_schema() {
  Value schema = schema_like(to_cluster_file(load_cluster_spec("dgx-a100")));
  schema["properties"]["extends"] = Value::Object{{"type", "string"}};
  schema["properties"]["sources"] = Value::Object{{"type", "object"}};
  return schema;
}

void print_keys() {
  Table table;
  for (const JobKey& key : job_keys()) table.add({key.name, key.help});
  table.print(0);
}

void schema(const Arguments& arguments) {
  const std::string kind = arguments.files.empty() ? "job" : arguments.files.front();
  if (arguments.files.size() > 1 || (kind != "job" && kind != "cluster")) {
    throw InputError("schema takes one word, which is job or cluster");
  }
  if (arguments.has("--keys") && kind == "job" && !arguments.json) return print_keys();
  Value document = kind == "job" ? job_schema() : cluster_schema();
  document["properties"]["$schema"] = Value::Object{{"type", "string"}};
  document["title"] = "stepcast " + kind + " file";
  document["$schema"] = "https://json-schema.org/draft/2020-12/schema";
  give_json(arguments, document);
}

}  // namespace

Command schema_command() {
  return {.name = "schema",
          .summary = "Prints the JSON Schema of job or cluster files",
          .example = R"(stepcast schema job > job.schema.json
                        stepcast schema cluster > cluster.schema.json
                        stepcast schema --keys)",
          .flags = {{"--keys", "", "Lists the job's keys with their meanings instead"}},
          .run = schema};
}

}  // namespace stepcast::cli
