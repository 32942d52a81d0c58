#include "sim/job/schema.hpp"

#include "sim/base/document.hpp"
#include "sim/job/draft.hpp"
#include "sim/job/keys.hpp"

namespace stepcast {
namespace {

Value of_type(const char* type) { return Value::Object{{"type", type}}; }

Value closed_object() {
  return Value::Object{{"type", "object"}, {"additionalProperties", false}, {"properties", Value::Object{}}};
}

}  // namespace

Value job_schema() {
  Value schema = closed_object();
  schema["properties"]["version"] = Value::Object{{"const", job_format_version}};
  for (const JobKey& key : job_keys()) {
    Value& section = schema["properties"][key.section()];
    if (section.is_null()) section = closed_object();
    Value& entry = section["properties"][key.short_name()] = parse_json(key.field.schema, key.name);
    entry["description"] = key.scope.holds ? key.help + ". Only for " + key.scope.description : key.help;
  }
  return schema;
}

Value schema_like(const Value& complete) {
  if (const auto* members = complete.get_if<Value::Object>()) {
    Value schema = closed_object();
    for (const Member& member : *members) schema["properties"][member.key] = schema_like(member.value);
    return schema;
  }
  if (const auto* items = complete.get_if<Value::List>()) {
    Value schema = of_type("array");
    if (!items->empty()) schema["items"] = schema_like(items->front());
    return schema;
  }
  return of_type(complete.get_if<bool>() ? "boolean" : complete.get_if<std::string>() ? "string" : "number");
}

}  // namespace stepcast
