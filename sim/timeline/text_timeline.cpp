#include "sim/timeline/text_timeline.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "sim/base/units.hpp"
#include "sim/timeline/palette.hpp"
#include "sim/timeline/strip.hpp"

namespace stepcast {
namespace {

constexpr int label_columns = 22;

/// Each column shows what fills most of it, or a dot where that is less than half.
std::string letters_of(const Strip& strip, const Viewport& view, std::set<int>& colours) {
  const auto columns = static_cast<int>(view.width);
  std::vector<std::array<double, max_colours>> filled(columns);
  for (const Mark& mark : strip.marks()) {
    const double left = view.x_of(mark.start);
    const double right = view.x_of(mark.end);
    for (auto column = static_cast<int>(left); column < columns && column < right; ++column) {
      filled[column][mark.colour] += std::min<double>(right, column + 1) - std::max<double>(left, column);
    }
  }
  std::string letters;
  for (const auto& shares : filled) {
    double total = 0;
    for (const double share : shares) total += share;
    const auto colour = static_cast<int>(std::ranges::max_element(shares) - shares.begin());
    if (total >= 0.5) colours.insert(colour);
    letters += total >= 0.5 ? palette[colour].letter : total > 0 ? '.' : ' ';
  }
  return letters;
}

std::string row(std::string_view label, std::string_view letters) {
  return fmt::format("{0:<{1}.{1}} |{2}|\n", label, label_columns, letters);
}

std::string legend(const std::set<int>& colours, std::size_t columns) {
  std::string text;
  std::size_t line_start = 0;
  const auto add = [&](const std::string& entry) {
    if (text.size() - line_start + entry.size() + 2 > columns) {
      text += '\n';
      line_start = text.size();
    }
    text += text.size() == line_start ? entry : "  " + entry;
  };
  for (const int colour : colours) add(fmt::format("{} {}", palette[colour].letter, palette[colour].label));
  add(". mostly idle");
  return text;
}

}  // namespace

std::string text_timeline(const Timeline& timeline, int columns) {
  constexpr int fewest_cells = 20;
  const int cells = std::max(columns - label_columns - 3, fewest_cells);
  const Viewport view = whole_view(timeline, cells);
  const std::vector<Strip> strips = lane_strips(timeline);
  std::set<int> colours;
  std::string text = fmt::format("{:{}}0{:>{}}\n", "", label_columns + 1,
                                 format_seconds(to_seconds(view.end - view.begin)), cells + 1);
  for (int ranks = 0; ranks < std::ssize(timeline.classes); ++ranks) {
    if (timeline.classes.size() > 2) {
      const int lane = busiest_lane(timeline, strips, ranks);
      if (lane >= 0) text += row(short_name_of(timeline.classes[ranks]), letters_of(strips[lane], view, colours));
      continue;
    }
    text += fmt::format("{:.{}}\n", timeline.classes[ranks].name, cells + label_columns);
    for (std::size_t lane = 0; lane < strips.size(); ++lane) {
      if (timeline.lanes[lane].rank_class != ranks || strips[lane].marks().empty()) continue;
      text += row("  " + timeline.lanes[lane].name, letters_of(strips[lane], view, colours));
    }
  }
  return text + legend(colours, cells + label_columns + 3);
}

}  // namespace stepcast
