#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>

#include "executor/state/host_copy.hpp"
#include "executor/state/safetensors.hpp"
#include "executor/state/shares.hpp"
#include "executor/step/rank.hpp"

namespace stepcast::executor {

/// What the optimizer keeps of each element.
enum class Field { param, exp_avg, exp_avg_sq };
inline constexpr std::array all_fields{Field::param, Field::exp_avg, Field::exp_avg_sq};

constexpr const char* name_of(Field field) {
  return std::array{"param", "exp_avg", "exp_avg_sq"}[static_cast<int>(field)];
}

/// The one fp32 by which a field of a scaled fragment is divided.
Array state_scale(const Rank& rank, const Partition& partition, const kernels::Segment& shard, Field field);

/// Downloads a field of one of the rank's own fragments, or of a part of one.
void read_field(const Rank& rank, HostCopy& copy, const Partition& partition, const kernels::Segment& shard,
                Field field, std::span<float> values);

/// Uploads a moment, or a master that is no remainder, of one of the rank's own whole fragments.
void write_field(Rank& rank, const Partition& partition, const kernels::Segment& shard, Field field,
                 std::span<const float> values);

/// The seeded weights of a rank's tensor, from its element `first`.
void draw_seeded_weights(const Share& share, std::uint64_t seed, std::int64_t first, std::span<float> values);

/// Gives the values of one of the rank's tensors, from its element `first`.
using StateSource = std::function<void(Field field, int tensor, std::int64_t first, std::span<float> values)>;

struct LoadOptions {
  bool with_moments = false;  ///< Otherwise they are left as they are.
  bool was_updated = false;   ///< The model's weights have been through a gather, and so through its type.
  std::string source;         ///< The file that an error names.
};

// These set the model's weights, the outgoing weights and the master weights. They talk to no other rank, and the
// rank's streams must be idle. A weight that is not finite in the model's type is an InputError.

void load_state(Rank& rank, const StateSource& source, const LoadOptions& options = {});
void load_seeded_weights(Rank& rank, std::uint64_t seed);
/// From a weights file, or from the `param/` tensors of a checkpoint.
void load_weights(Rank& rank, TensorFile& file);
/// Throws an InputError unless `load_weights` would succeed on every rank.
void require_weights(const Plan& plan, const TensorFile& file);

inline constexpr const char* advice_on_divergence = "lower optimizer.lr, or raise optimizer.eps";

/// Throws a CheckFailure if an update has left one of the rank's own weights not finite. Its streams must be idle.
void require_finite_weights(Rank& rank);

}  // namespace stepcast::executor
