#pragma once

#include "sim/base/value.hpp"

namespace stepcast {

/// The JSON Schema of a job file, for editors. It holds each key's type and limits, but not the rules between keys.
Value job_schema();

/// The schema of documents that have at most the keys of `complete`, with values of the same types.
Value schema_like(const Value& complete);

}  // namespace stepcast
