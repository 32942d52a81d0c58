#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "executor/run/statistics.hpp"
#include "sim/cost/measured_kernels.hpp"

namespace stepcast::executor {

inline int launches_in(const Work& work) {
  const auto* pass = std::get_if<MemoryPass>(&work);
  return pass == nullptr ? 1 : std::max(1, pass->launches);
}

/// The times of each kernel and shape.
class SampleBook {
 public:
  using Key = std::tuple<std::string, DType, std::vector<std::int64_t>>;

  static Key key_of(const Work& work, std::string_view own_kernel = {}) {
    KernelSample sample = sample_of(work, own_kernel).value();
    return {std::move(sample.kernel), sample.type, std::move(sample.shape)};
  }

  /// `seconds` is for all of the work's launches. It may be a difference of two times, and so come out too small.
  void add(const Work& work, double seconds, std::string_view own_kernel = {}) {
    constexpr double least_seconds = 1e-7;
    times_[key_of(work, own_kernel)].push_back(std::max(least_seconds, seconds / launches_in(work)));
  }

  std::vector<KernelSample> samples() const {
    std::vector<KernelSample> samples;
    samples.reserve(times_.size());
    for (const auto& [key, times] : times_) {
      samples.push_back({std::get<0>(key), std::get<1>(key), std::get<2>(key), summarise(times)});
    }
    return samples;
  }

 private:
  std::map<Key, std::vector<double>> times_;
};

}  // namespace stepcast::executor
