#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace stepcast {

enum class SparseScheme {
  dense,
  topk_a,
  topk_a2,
  topk_a_opt,
  gtopk,
  topk_sa,
  gaussiank,
  gaussiank_concat,
  gaussiank_sa,
  oktopk,
};
/// Which of Ok-Topk's three copies gives the constants.
enum class OkTopkVariant { vgg, lstm, bert };
enum class SparseUpdate { sgd, adam };

struct SparseOptions {
  SparseScheme scheme = SparseScheme::oktopk;
  bool sparse = true;  ///< False forces the dense scheme.
  double density = 0.001;
  std::vector<double> density_schedule;  ///< One for each of the first epochs; `density` follows.
  std::int64_t steps_per_epoch = 0;
  std::int64_t warmup_steps = 512;
  std::int64_t merge_elements = std::int64_t{640} << 20;
  double norm_clip = 0;  ///< 0: off.
  OkTopkVariant oktopk_constants = OkTopkVariant::vgg;
  int threshold_period = 32;
  int region_period = 64;
  bool balance = false;
  SparseUpdate update = SparseUpdate::sgd;
  double momentum = 0;
  bool diagnostics = false;
  // What the simulator assumes of the gradients.
  double selection_overlap = 0;  ///< The share of a rank's selection that all ranks have in common.
  double region_skew = 1;        ///< The load of the busiest equal region over the mean.

  SparseScheme effective_scheme() const { return sparse ? scheme : SparseScheme::dense; }
};

/// How a rank picks its entries.
enum class SparseSelector {
  none,
  largest,   ///< Exactly the k largest; of equal ones, those with the lower indices.
  exact,     ///< All that reach the k-th largest magnitude.
  reused,    ///< The same, with a threshold that is kept between exact steps.
  adapted,   ///< The same, with a kept threshold that follows the count.
  gaussian,  ///< All that reach a threshold estimated from the mean and the variance.
};

/// How the entries travel.
enum class SparsePattern { all_reduce, gather, tree, regions };

/// A scheme of Ok-Topk (Li and Hoefler, PPoPP 2022) as the parts that it is made of.
struct SchemeTraits {
  std::string_view name;
  SparseSelector selector = SparseSelector::none;
  SparsePattern pattern = SparsePattern::all_reduce;
  bool trims = false;  ///< Keeps only the largest sums, so that some selected entries stay in the residual.
  bool clips = false;  ///< `norm_clip` applies.
  // Upstream only.
  bool sends_indices_apart = false;
  bool adds_on_host = false;

  bool keeps_threshold() const { return selector == SparseSelector::reused || selector == SparseSelector::adapted; }
  bool has_runtime_counts() const {
    return pattern == SparsePattern::regions ||
           (pattern == SparsePattern::gather && selector != SparseSelector::largest);
  }
};

const SchemeTraits& traits_of(SparseScheme scheme);
inline std::string_view name_of(SparseScheme scheme) { return traits_of(scheme).name; }

/// A kept threshold falls when fewer than `low`·k entries pass, and rises when more than `high`·k do.
struct ThresholdRule {
  double low = 0;
  double high = 0;
  double divisor = 1;
  double multiplier = 1;
};

struct OkTopkConstants {
  std::int64_t warmup_steps = 0;
  int threshold_period = 0;
  int region_period = 0;
  ThresholdRule local;
  ThresholdRule global;
  bool balance = false;
};

OkTopkConstants constants_of(OkTopkVariant variant);

/// Before it selects, a selector may move its threshold by `factor`, at most `moves` times, until between `low`·k and
/// `high`·k entries pass.
struct ThresholdSearch {
  double low = 0;
  double high = 0;
  double factor = 1;
  int moves = 0;
};

inline constexpr ThresholdSearch gaussian_search{.low = 0.75, .high = 1.25, .factor = 1.02, .moves = 20};
inline constexpr ThresholdSearch oktopk_search{.low = 0, .high = 4.0 / 3, .factor = 1.03, .moves = 5};

/// The k of a group.
std::int64_t top_count(std::int64_t elements, double density);

}  // namespace stepcast
