#pragma once

#include <string>
#include <unordered_set>
#include <vector>

#include "sim/base/value.hpp"

namespace stepcast {

inline constexpr std::size_t max_listed_tensors = 200'000;

/// Assembles a Value from a parser's events, within the limits of document.hpp.
class TreeBuilder {
 public:
  /// A job's files also have limits on their top-level keys and on their tensors. A tensor file's header may have as
  /// many values as the entries that fit into it.
  enum class Limits { general, of_a_job, of_a_tensor_file };

  explicit TreeBuilder(std::string source, Limits limits = Limits::of_a_job)
      : source_(std::move(source)), limits_(limits) {}

  /// Starts an empty list or object; what follows goes inside it until `close`.
  void open(Value container, int line);
  /// Returns the finished container, valid until the next call.
  const Value& close();
  void key(std::string name, int line);
  /// Adds a scalar, or a copy of an earlier tree.
  void add(Value value, int line);
  /// Counts a copy that the parser keeps for itself against the same limits.
  void count_copy(const Value& value) { count(value, 0, value.line); }
  bool expects_key() const;
  Value take() { return std::move(root_); }

 private:
  struct Level {
    Value container;
    std::unordered_set<std::string> keys;  ///< Empty while they are few enough to search.
    bool has_key = false;
    bool lists_tensors = false;
  };

  void count(const Value& value, int depth, int line);
  const Value& attach(Value value);

  std::string source_;
  Limits limits_;
  std::vector<Level> levels_;
  Value root_;
  std::int64_t nodes_ = 0;
  std::int64_t text_bytes_ = 0;
};

}  // namespace stepcast
