#include <fmt/core.h>

#include <algorithm>
#include <optional>
#include <set>

#include "executor/state/checkpoint.hpp"
#include "executor/state/checkpoint_format.hpp"
#include "executor/state/checkpoint_values.hpp"
#include "executor/state/sparse_state.hpp"
#include "sim/base/units.hpp"

namespace stepcast::executor {
namespace {

/// The bytes of the data that one rank checks.
Extent stretch_of(const TensorFile& file, int rank, int ranks) {
  const std::int64_t each = ceil_div(file.data_bytes(), ranks);
  return {std::min(file.data_bytes(), rank * each), std::min(file.data_bytes(), (rank + 1) * each)};
}

std::string checksum_of(TensorFile& file, Extent stretch) {
  Checksum checksum;
  std::vector<std::byte> bytes;
  for (std::int64_t begin = stretch.begin; begin < stretch.end; begin += mebibyte) {
    bytes.resize(std::min(mebibyte, stretch.end - begin));
    file.read_data(begin, bytes);
    checksum.add(bytes);
  }
  return checksum.text();
}

/// The ranks share the reading. A file that was edited on purpose can go without a checksum.
void verify(TensorFile& file, const kernels::Counters& counters, Network& network) {
  const auto stated = file.metadata().find(checksum_key);
  std::string own;
  together(network, [&] {
    if (stated != file.metadata().end()) own = checksum_of(file, stretch_of(file, network.rank(), network.size()));
  });
  const std::vector<std::string> parts = gather(network, own);
  together(network, [&] {
    if (network.rank() > 0 || own.empty()) return;
    Checksum found(counters);
    for (int rank = 0; const std::string& part : parts)
      found.add_part(part, stretch_of(file, rank++, network.size()).size());
    if (found.text() == stated->second) return;
    throw InputError({file.name()},
                     fmt::format("is damaged: its checksum is {}, but its header says {}; use another copy, "
                                 "or if you edited it, remove \"{}\" from its metadata",
                                 found.text(), stated->second, checksum_key));
  });
}

}  // namespace

kernels::Counters require_checkpoint(const Plan& plan, const TensorFile& file) {
  const kernels::Counters counters = counters_of(file);
  std::set<std::string> weights;
  for (const WholeTensor& whole : whole_tensors(plan)) {
    for (const Field field : fields_of(plan, whole)) file.require(checkpoint_name(field, whole.name), whole.elements);
    weights.insert(checkpoint_name(Field::param, whole.name));
  }
  for (const auto& [name, entry] : file.entries()) {
    if (!name.starts_with(checkpoint_name(Field::param, "")) || weights.contains(name)) continue;
    throw InputError({file.name()},
                     fmt::format("holds \"{}\", which the model lacks; use the file of this model", name));
  }
  require_sparse_state(plan, file);
  return counters;
}

std::int64_t load_checkpoint(Rank& rank, const std::filesystem::path& path, ResumeOptions options) {
  rank.device.finish_all();
  std::optional<TensorFile> file;
  kernels::Counters counters;
  std::vector<std::int64_t> missed_updates;
  together(rank.network, [&] {
    counters = require_checkpoint(rank.plan, file.emplace(path));
    missed_updates = saved_missed_updates(rank.plan, rank.number, *file);
  });
  verify(*file, counters, rank.network);
  together(rank.network, [&] {
    if (options.restarts_loss_scale || saved_loss_scale(*file).is_setting) {
      counters.loss_scale = static_cast<float>(rank.plan.loss_scale);
      counters.clean_steps = 0;
    }
    check_checkpoint_values(rank, *file, options.drops_state);
  });
  together(rank.network, [&] {
    const auto source = [&](Field field, int tensor, std::int64_t first, std::span<float> values) {
      const Share share = share_of(rank.plan, rank.number, tensor);
      file->read(checkpoint_name(field, share.name), share.offset + first, values);
    };
    load_state(rank, source, {.with_moments = true, .was_updated = counters.updates > 0, .source = file->name()});
    load_sparse_state(rank, *file, counters.updates);
    rank.write_counters(counters);
    rank.write_missed_updates(missed_updates);
  });
  return counters.steps;
}

}  // namespace stepcast::executor
