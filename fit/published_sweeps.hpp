#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "sim/base/value.hpp"
#include "sim/cost/collective_fit.hpp"

namespace stepcast::fit {

/// One sweep of data/collectives.json. A family is the sweeps of one publisher or machine.
struct PublishedSweep {
  std::string id;
  std::string family;
  Benchmark benchmark;
};
using PublishedSweeps = std::vector<PublishedSweep>;

PublishedSweeps read_published_sweeps(const std::filesystem::path& data);

/// The content of topologies/fitted/nccl.json, from these sweeps alone.
Value fit_presets(const PublishedSweeps& sweeps);

/// The sweeps, on presets that have the `fitted` constants.
PublishedSweeps with_constants(PublishedSweeps sweeps, const Value& fitted);

}  // namespace stepcast::fit
