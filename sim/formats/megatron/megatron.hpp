#pragma once

#include <string_view>

#include "sim/formats/format.hpp"

namespace stepcast::formats::megatron {

const Table& table();
FrameworkRules rules_of(const Job& own, const LaunchFile& file);

/// What Megatron-LM makes of its flags. `program` is the path of its pretrain_*.py, where that is known.
JobDraft draft_of_flags(LaunchSettings settings, std::string_view program);

}  // namespace stepcast::formats::megatron
