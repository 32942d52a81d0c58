#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "sim/formats/framework_rules.hpp"
#include "tuner/axis.hpp"
#include "tuner/key_values.hpp"

namespace stepcast {

/// What the user lets the tuner change.
struct SpaceRequest {
  bool layout = false;
  bool arithmetic = false;
  bool keeps_shards = false;        ///< Freezes all that a checkpoint's shard layout depends on.
  std::vector<std::string> frozen;  ///< Dotted keys.
  std::vector<KeyValues> ranges;    ///< These replace a key's values, or add a key.
  /// Whether the user's framework has a way to set a key. Empty where it has one for all.
  std::function<bool(const std::string& key)> can_set;
  FrameworkRules rules;  ///< What the user's framework allows.
};

/// For each axis, the index of a value.
using Point = std::vector<std::uint16_t>;

/// The jobs that differ from the user's only along the axes. Each axis includes the user's own value.
class Space {
 public:
  /// A range for a key that cannot be tuned, or with a value that the framework forbids, is an InputError.
  Space(const Job& job, const Cluster& cluster, const SpaceRequest& request);

  const std::vector<Axis>& axes() const { return axes_; }
  const Job& own_job() const { return job_; }
  const FrameworkRules& rules() const { return rules_; }
  const Point& own_point() const { return own_point_; }
  /// The number of points, valid or not.
  double size() const;
  int changes_at(const Point& point) const;

  /// Settings that a new layout rules out are switched off, as the frameworks do.
  Job job_at(const Point& point) const;
  /// The same job's one point, with the user's value for each key that is not read. Nothing if it breaks a rule.
  std::optional<Point> settled(Point point) const;
  /// The point with the user's values on the axes that reach only the optimizer.
  Point context_of(Point point) const;

 private:
  void add_axis(Axis axis);
  void make_implied_changes(Job& job) const;
  /// What forbids a value, under the user's settings and after any one change to them. Null where nothing does.
  const FrameworkRules::Restriction* objection_to(const Axis& axis, const Value& value,
                                                  const std::vector<Axis>& axes) const;

  Job job_;
  Cluster cluster_;
  FrameworkRules rules_;
  std::vector<Axis> axes_;
  Point own_point_;
  std::vector<std::function<void(Job&, int value)>> setters_;
};

/// Steps through all combinations of the given axes' values. Returns false after the last, back at the first.
bool next_combination(const Space& space, const std::vector<int>& axes, Point& point);

}  // namespace stepcast
