#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "executor/state/load.hpp"
#include "executor/state/shares.hpp"
#include "kernels/state.hpp"

namespace stepcast::executor {

inline constexpr const char* checksum_key = "crc32";

std::string checkpoint_name(Field field, const std::string& tensor);
/// A tensor that no optimizer updates has only its weight.
std::span<const Field> fields_of(const Plan& plan, const WholeTensor& whole);

/// All but the checksum.
Metadata metadata_of(const kernels::Counters& counters);
/// Throws an InputError for another format or version.
kernels::Counters counters_of(const TensorFile& file);

/// How the saved loss scale came about.
struct SavedLossScale {
  int window = 0;
  bool is_setting = false;  ///< It is the job's own and fixed, and so no state that a resumed run must keep.
};
void add_loss_scale_metadata(SavedLossScale scale, Metadata& metadata);
SavedLossScale saved_loss_scale(const TensorFile& file);
/// For each of a rank's tensors, the updates for which no rank had a gradient of it. Only counts above 0 are stored.
void add_missed_updates(const Plan& plan, std::span<const std::int64_t> missed, Metadata& metadata);
std::vector<std::int64_t> saved_missed_updates(const Plan& plan, int rank, const TensorFile& file);
/// The `steps` of a checkpoint of any version; nothing for another file.
std::optional<std::int64_t> saved_steps(const TensorFile& file);

/// Whether training can go on from the value. A second moment that has overflowed only stills its weight.
inline bool is_usable(Field field, float value) {
  return field == Field::exp_avg_sq ? value >= 0 : std::isfinite(value);
}

/// The CRC-32 of the counters as text, followed by the file's data.
class Checksum {
 public:
  Checksum() = default;
  explicit Checksum(const kernels::Counters& counters);

  void add(std::span<const std::byte> bytes);
  /// Continues with so many bytes, of which `part` is the `text`.
  void add_part(const std::string& part, std::int64_t bytes);
  /// Always eight characters.
  std::string text() const;

 private:
  unsigned long value_ = 0;
};

}  // namespace stepcast::executor
