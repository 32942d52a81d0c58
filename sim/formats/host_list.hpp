#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "sim/base/errors.hpp"

namespace stepcast {

/// The names of a Slurm host list such as "login,gpu[01-04,07]-[1-2]", of which there may be `most`. Throws InputError.
std::vector<std::string> expand_host_list(std::string_view list, std::size_t most, const Origin& origin);

}  // namespace stepcast
