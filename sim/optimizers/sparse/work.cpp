#include "sim/optimizers/sparse/sparse.hpp"

#include <algorithm>
#include <cmath>

#include "sim/job/software.hpp"

namespace stepcast {
namespace {

/// Assumed, not measured: one host thread's copy, which also bounds a transfer from pageable memory.
constexpr double host_bytes_per_second = 10e9;
constexpr double entry_bytes = 8;
/// Changing one value at a random place reads and writes a whole sector.
constexpr double scattered_bytes = 64;

struct Cost {
  double bytes = 0;
  double launches = 0;

  Cost operator+(Cost other) const { return {bytes + other.bytes, launches + other.launches}; }
  Cost operator*(double times) const { return {bytes * times, launches * times}; }
};

/// The passes of kernels/sparse.
struct OwnKernels {
  static constexpr double chunk = sparse_chunk_elements;

  /// Reads the peaks, and the chunks in which any of `passing` values lies.
  static Cost scan(double elements, double passing) {
    const double touched = 1 - std::pow(1 - std::min(1.0, passing / elements), chunk);
    return {elements * (2 / chunk + 4 * touched), 1};
  }
  static Cost stream(double elements, double bytes_each) { return {elements * bytes_each, 1}; }
  static Cost threshold(double elements, double passing) {
    return scan(elements, passing) * 2 + Cost{entry_bytes * passing, 1};
  }
  /// The first digit's bin holds about as many again as lie above it.
  static Cost kth_largest(double elements, double k) { return scan(elements, 2 * k) + scan(elements, k) + Cost{0, 3}; }
  static Cost largest(double elements, double k) { return kth_largest(elements, k) + threshold(elements, k); }
  static Cost survey(double elements) { return stream(elements, 4); }
  static Cost moments(double /*elements*/) { return {}; }
  /// One pass counts at every threshold that the search can reach.
  static Cost search(double elements, double lowest_passing, double /*moves*/) {
    return scan(elements, lowest_passing) + Cost{0, 2};
  }
  static Cost sum(double elements, double entries, double /*lists*/) {
    return {4 * elements + entry_bytes * entries + std::min(8 * elements, scattered_bytes * entries), 1};
  }
};

/// Fitted to PyTorch 2.11 on an H100, at 2^24 and 2^27 values: 436 and 3,124 µs for `topk` of the magnitudes, and 190
/// and 1,011 µs for a comparison, `nonzero` and a gather.
struct TorchOperations {
  /// The bytes that take PyTorch's elementwise kernels as long as a plain copy takes for `copied_bytes`.
  static double measured(double copied_bytes) {
    return copied_bytes * software_profile(Software::pytorch).costs.efficiency.streaming;
  }
  static Cost stream(double elements, double bytes_each) { return {elements * bytes_each, 1}; }
  static Cost threshold(double elements, double /*passing*/) { return {measured(20.7) * elements, 24}; }
  static Cost kth_largest(double elements, double /*k*/) { return {measured(67.7) * elements, 17}; }
  static Cost largest(double elements, double k) { return kth_largest(elements, k); }
  static Cost survey(double /*elements*/) { return {}; }
  static Cost moments(double elements) { return {8 * elements, 2}; }
  static Cost search(double elements, double passing, double moves) {
    return threshold(elements, passing) * (1 + moves);
  }
  static Cost sum(double elements, double entries, double lists) {
    return {4 * elements + (entry_bytes + 2 * scattered_bytes) * entries, 1 + 3 * lists};
  }
};

template <class Library>
Cost selection_cost(const SparseLayout& layout, const SparseAction& action, const ExpectedCounts& counts) {
  const auto elements = static_cast<double>(layout.groups[action.group].elements);
  const auto k = static_cast<double>(counts.k);
  const SparseSelector selector = layout.scheme().selector;
  if (selector == SparseSelector::largest) return Library::largest(elements, k);
  const Cost listing = Library::threshold(elements, counts.selected) + Cost{0, layout.state.exists() ? 1.0 : 0.0};
  if (selector == SparseSelector::gaussian) {
    // Its lowest threshold is two thirds of the estimate, which lets about ten times as many through.
    return Library::moments(elements) + Library::search(elements, 10 * k, counts.searches) + listing;
  }
  if (selector == SparseSelector::exact || action.exact) return Library::kth_largest(elements, k) + listing;
  if (selector == SparseSelector::reused) return listing + Cost{0, 1};
  return Library::search(elements, counts.selected, counts.searches) + listing;
}

template <class Library>
Cost cost_of(const SparseLayout& layout, const SparseAction& action, const ExpectedCounts& counts, double width) {
  const SchemeTraits& scheme = layout.scheme();
  const auto elements = static_cast<double>(layout.groups[action.group].elements);
  const auto k = static_cast<double>(counts.k);
  const double ranks = layout.ranks;
  const double region = elements / ranks;
  switch (action.task) {
    case SparseTask::select: {
      const bool clips = scheme.clips && layout.options.norm_clip > 0;
      return (Library::stream(elements, width) + Cost{0, 1}) * (clips ? 1 : 0) + Library::stream(elements, width + 8) +
             selection_cost<Library>(layout, action, counts);
    }
    case SparseTask::sum_region:
      return Library::sum(region, counts.scattered.busiest, ranks) + Library::survey(region) + Cost{0, 1} +
             Library::threshold(region, counts.gathered.busiest);
    case SparseTask::merge: return Cost{4 * entry_bytes * k, 1} + Library::survey(2 * k) + Library::largest(2 * k, k);
    case SparseTask::mark_dropped: return {3 * entry_bytes * k, 1};
    case SparseTask::sum_lists:
      if (counts.gathers_dense) return {0, 1};
      if (scheme.pattern == SparsePattern::tree) return Library::sum(elements, k, 1);
      return Library::sum(elements, ranks * counts.gathered.mean, scheme.pattern == SparsePattern::gather ? ranks : 1);
    case SparseTask::trim:
      return Library::survey(elements) + Library::largest(elements, k) + Library::sum(elements, k, 1);
    case SparseTask::clear: return {(entry_bytes + scattered_bytes) * counts.selected, 1};
    case SparseTask::copy_gradients: return Library::stream(elements, width + 4);
    case SparseTask::copy_corrected: return Library::stream(elements, width + 8);
    case SparseTask::measure_gradients: return Library::stream(elements, 4) + Cost{0, 1};
    case SparseTask::measure_distance:
      return Library::survey(elements) + Library::largest(elements, k) + Library::sum(elements, k, 1) +
             Library::stream(elements, 8) + Cost{0, 1};
    default: return {entry_bytes * ranks, 1};
  }
}

}  // namespace

Work sparse_work(const SparseLayout& layout, const SparseAction& action, const ExpectedCounts& counts,
                 const Training& training) {
  const auto width = static_cast<double>(bytes_of(training.model_type()));
  const Cost cost = training.software == Software::native ? cost_of<OwnKernels>(layout, action, counts, width)
                                                          : cost_of<TorchOperations>(layout, action, counts, width);
  return MemoryPass{std::llround(cost.bytes), static_cast<int>(std::lround(cost.launches))};
}

Work staging_work(double bytes) { return TimedWork{bytes / host_bytes_per_second}; }

}  // namespace stepcast
