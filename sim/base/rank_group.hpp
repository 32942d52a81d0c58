#pragma once

#include <compare>

namespace stepcast {

/// The ranks first, first + stride, and so on.
struct RankGroup {
  int first = 0;
  int size = 1;
  int stride = 1;

  constexpr int member(int index) const { return first + index * stride; }
  constexpr int last() const { return member(size - 1); }
  constexpr auto operator<=>(const RankGroup&) const = default;
};

/// A way to split all ranks into groups of `size` members that lie `stride` apart.
struct GroupShape {
  int size = 1;
  int stride = 1;

  /// The position of `rank` within its group.
  constexpr int index_of(int rank) const { return rank / stride % size; }
  constexpr RankGroup group_of(int rank) const { return {rank - index_of(rank) * stride, size, stride}; }
  constexpr auto operator<=>(const GroupShape&) const = default;
};

}  // namespace stepcast
