#pragma once

#include <string_view>

#include "sim/formats/launch_settings.hpp"
#include "sim/job/draft.hpp"

namespace stepcast {

/// What Megatron-LM makes of its flags. `program` is the path of its pretrain_*.py, where that is known.
JobDraft draft_of_megatron_flags(LaunchSettings settings, std::string_view program);

/// Whether a flag takes no value, for the common ones.
bool is_megatron_switch(std::string_view flag);

}  // namespace stepcast
