#include "tuner/space.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "sim/base/text.hpp"
#include "sim/engine/simulator.hpp"
#include "sim/job/keys.hpp"
#include "sim/job/options.hpp"
#include "sim/job/validity.hpp"

namespace stepcast {
namespace {

std::vector<Axis> requested_axes(const Job& job, const Cluster& cluster, const SpaceRequest& request) {
  std::vector<Axis> axes;
  const auto add = [&](std::vector<Axis> more, bool asked_for) {
    for (Axis& axis : more) {
      const bool ranged = std::ranges::find(request.ranges, axis.key, &KeyValues::key) != request.ranges.end();
      const bool settable = !request.can_set || !has_option(job, axis.key) || request.can_set(axis.key);
      if (ranged || (asked_for && settable)) axes.push_back(std::move(axis));
    }
  };
  add(optimizer_axes(job, cluster), true);
  add(arithmetic_axes(job), request.arithmetic);
  add(layout_axes(job, cluster), request.layout);
  return axes;
}

void require_tunable(const Job& job, const std::string& key) {
  const Origin origin{"--over"};
  if (key.starts_with("model.") || key.starts_with("cluster.") || key == "optimizer.kind" || key == "batch.global") {
    throw InputError(origin, fmt::format("{} makes another job, not another setting of this one; compare its values "
                                         "with `stepcast sweep --over`",
                                         key));
  }
  if (!has_option(job, key)) {
    throw InputError(origin, fmt::format("{} has no effect here; it applies only to {}", key,
                                         job.keys->find(key)->scope.description));
  }
}

/// A value as the job would give it back, so that equal settings compare equal.
Value normalised(Job job, const std::string& key, const Value& value) {
  set_option(job, key, value);
  return get_option(job, key);
}

/// Whether the key is read under the user's settings, or after one change to them.
bool can_be_read(const Job& job, const Axis& axis, const std::vector<Axis>& axes, int gpus_per_node) {
  const JobKey& key = *job.keys->find(axis.key);
  if (key.is_read(job, gpus_per_node)) return true;
  for (const Axis& other : axes) {
    Job changed = job;
    for (const Value& value : other.values) {
      set_option(changed, other.key, value);
      if (key.is_read(changed, gpus_per_node)) return true;
    }
  }
  return false;
}

/// Numbers ascend and "unset" comes last; all else keeps its order.
double sort_key(const Value& value) {
  if (value.is_null()) return std::numeric_limits<double>::infinity();
  if (const auto* flag = value.get_if<bool>()) return *flag ? 1 : 0;
  return parse_number(value_text(value)).value_or(0);
}

void switch_off_what_the_layout_excludes(Parallel& split) {
  split.sequence_parallel = split.sequence_parallel && split.tp > 1;
  split.tp_overlap = split.tp_overlap && split.sequence_parallel;
  split.p2p_overlap = split.p2p_overlap && split.vpp > 1;
  split.defer_embedding_wgrad = split.defer_embedding_wgrad && split.pp > 1;
}

}  // namespace

Space::Space(const Job& job, const Cluster& cluster, const SpaceRequest& request)
    : job_(job), cluster_(cluster), rules_(request.rules) {
  std::vector<Axis> axes = requested_axes(job, cluster, request);
  for (const KeyValues& range : request.ranges) {
    require_tunable(job, range.key);
    auto axis = std::ranges::find(axes, range.key, &Axis::key);
    if (axis == axes.end()) axis = axes.insert(axis, {.key = range.key, .reach = Reach::workload});
    axis->values.clear();
    for (const Value& value : range.values) axis->values.push_back(normalised(job, range.key, value));
  }
  std::erase_if(axes, [&](const Axis& axis) {
    return std::ranges::find(request.frozen, axis.key) != request.frozen.end() ||
           (request.keeps_shards && axis.changes_shards);
  });
  const std::vector<Axis> offered = axes;
  for (Axis& axis : axes) {
    const bool ranged = std::ranges::find(request.ranges, axis.key, &KeyValues::key) != request.ranges.end();
    std::erase_if(axis.values, [&](const Value& value) {
      const FrameworkRules::Restriction* objection = objection_to(axis, value, offered);
      if (objection && ranged) {
        throw InputError({"--over"},
                         fmt::format("{} cannot be {}: {}", axis.key, value_text(value), objection->reason));
      }
      return objection != nullptr;
    });
  }
  for (const Axis& axis : axes) {
    if (can_be_read(job, axis, axes, cluster.gpus_per_node())) add_axis(axis);
  }
}

const FrameworkRules::Restriction* Space::objection_to(const Axis& axis, const Value& value,
                                                       const std::vector<Axis>& axes) const {
  if (rules_.restrictions.empty() || (!axis.in_force.is_null() && value == axis.in_force)) return nullptr;
  Job alone = job_;
  set_option(alone, axis.key, value);
  Job job = alone;
  make_implied_changes(job);
  const FrameworkRules::Restriction* objection = rules_.broken_by(job);
  if (objection == nullptr) return nullptr;
  for (const Axis& other : axes) {
    if (other.key == axis.key) continue;
    for (const Value& other_value : other.values) {
      job = alone;
      set_option(job, other.key, other_value);
      make_implied_changes(job);
      if (is_valid(job, cluster_.gpus_per_node()) && !rules_.broken_by(job)) return nullptr;
    }
  }
  return objection;
}

void Space::add_axis(Axis axis) {
  const Value own = axis.in_force.is_null() ? get_option(job_, axis.key) : axis.in_force;
  if (std::ranges::find(axis.values, own) == axis.values.end()) axis.values.push_back(own);
  if (axis.values.size() == 1) return;
  std::ranges::stable_sort(axis.values, {}, sort_key);
  own_point_.push_back(std::ranges::find(axis.values, own) - axis.values.begin());
  std::vector<Setting> settings;
  settings.reserve(axis.values.size());
  for (const Value& value : axis.values) settings.push_back({axis.key, value, {"the tuner"}});
  const JobKey* rival = job_.keys->find(axis.replaces);
  setters_.emplace_back(
      [&field = job_.keys->find(axis.key)->field, settings, rival, implied = axis.implies](Job& job, int value) {
        if (rival) rival->field.reset(job);
        if (settings[value].value.is_null()) {
          field.reset(job);
        } else {
          field.read(job, settings[value]);
        }
        for (const Member& other : implied) set_option(job, other.key, other.value);
      });
  axes_.push_back(std::move(axis));
}

double Space::size() const {
  double size = 1;
  for (const Axis& axis : axes_) size *= static_cast<double>(axis.values.size());
  return size;
}

int Space::changes_at(const Point& point) const {
  int changes = 0;
  for (std::size_t axis = 0; axis < point.size(); ++axis) changes += point[axis] != own_point_[axis] ? 1 : 0;
  return changes;
}

Job Space::job_at(const Point& point) const {
  Job job = job_;
  for (std::size_t axis = 0; axis < point.size(); ++axis) {
    if (point[axis] != own_point_[axis]) setters_[axis](job, point[axis]);
  }
  make_implied_changes(job);
  return job;
}

void Space::make_implied_changes(Job& job) const {
  switch_off_what_the_layout_excludes(job.parallel);
  if (needs_single_queue(job, cluster_.gpu()) && !needs_single_queue(job_, cluster_.gpu())) {
    job.env.cuda_device_max_connections = 1;
  }
  if (rules_.follow_layout) rules_.follow_layout(job);
}

std::optional<Point> Space::settled(Point point) const {
  Job job = job_at(point);
  bool reset = false;
  for (std::size_t axis = 0; axis < point.size(); ++axis) {
    if (point[axis] == own_point_[axis] || job.keys->find(axes_[axis].key)->is_read(job, cluster_.gpus_per_node()))
      continue;
    point[axis] = own_point_[axis];
    reset = true;
  }
  if (reset) job = job_at(point);
  const bool loses_single_queue = job.env.cuda_device_max_connections != job_.env.cuda_device_max_connections &&
                                  job.env.cuda_device_max_connections != 1 && needs_single_queue(job, cluster_.gpu());
  if (loses_single_queue || !is_valid(job, cluster_.gpus_per_node()) || rules_.broken_by(job)) return std::nullopt;
  return point;
}

Point Space::context_of(Point point) const {
  for (std::size_t axis = 0; axis < point.size(); ++axis) {
    if (axes_[axis].reach == Reach::optimizer) point[axis] = own_point_[axis];
  }
  return point;
}

bool next_combination(const Space& space, const std::vector<int>& axes, Point& point) {
  for (const int axis : axes) {
    if (++point[axis] < space.axes()[axis].values.size()) return true;
    point[axis] = 0;
  }
  return false;
}

}  // namespace stepcast
