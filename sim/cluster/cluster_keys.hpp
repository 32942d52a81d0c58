#pragma once

#include "sim/base/setting.hpp"
#include "sim/cluster/cluster_spec.hpp"

namespace stepcast {

/// The member named `key`, which is in lower case, however the file writes it. Null where there is none.
const Value* find_in_any_case(const Value& object, std::string_view key);

/// Reads the top-level keys of one cluster file over `spec`, but for `extends` and `nccl`.
void read_hardware(const Setting& file, ClusterSpec& spec);

/// Reads the members of an `nccl` section over `constants`.
void read_constants(const Setting& section, NcclConstants& constants);

/// Every key that `read_hardware` and `read_constants` read.
Value write_all_keys(const ClusterSpec& spec);

}  // namespace stepcast
