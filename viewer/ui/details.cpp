#include "viewer/ui/details.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "sim/base/units.hpp"
#include "viewer/ui/widgets.hpp"

namespace stepcast::viewer {
namespace {

SpanId draw_facts(const std::vector<Fact>& facts, bool wraps) {
  SpanId clicked = no_span;
  for (const Fact& fact : facts) {
    text(fact.label, faint_rgb);
    ImGui::SameLine(em(6));
    if (fact.link == no_span) {
      (wraps ? wrapped : text)(fact.text, ink_rgb);
    } else if (link(fact.text)) {
      clicked = fact.link;
    }
  }
  return clicked;
}

std::string signed_seconds(double change) {
  return std::abs(change) < least_shown_seconds ? "" : (change > 0 ? "+" : "-") + format_seconds(std::abs(change));
}

void number_cell(const std::string& number, std::uint32_t rgb = ink_rgb) {
  ImGui::TableNextColumn();
  right_aligned(number, rgb);
}

}  // namespace

void span_tooltip(const Timeline& timeline, SpanId span) {
  ImGui::BeginTooltip();
  text(title_of(timeline, timeline.spans[span]).substr(0, 120));
  ImGui::Separator();
  draw_facts(describe(timeline, span), false);
  ImGui::EndTooltip();
}

SpanId draw_span_details(const Timeline& timeline, SpanId span) {
  heading(title_of(timeline, timeline.spans[span]));
  draw_facts(describe(timeline, span), true);
  return draw_facts(explain(timeline, span), true);
}

void draw_breakdown(const Document& document, const Document& baseline) {
  const char* change = &document == &baseline ? "" : "Change";
  if (!begin_table("breakdown",
                   {{"Where the step goes"}, {"Time", 5}, {"Share", 3.3F}, {change, *change ? 5.5F : 0.1F}}))
    return;
  std::array<int, activity_count> lines{};
  std::iota(lines.begin(), lines.end(), 0);
  // By the baseline's sizes, so that a change of setting leaves the rows in place.
  std::ranges::stable_sort(lines, std::greater{}, [&](int line) { return baseline.breakdown.seconds[line]; });
  for (const int line : lines) {
    const double seconds = document.breakdown.seconds[line];
    const double before = baseline.breakdown.seconds[line];
    if (seconds <= 0 && before <= 0) continue;
    const double share = seconds / document.breakdown.total();
    ImGui::TableNextColumn();
    const ImVec2 at = ImGui::GetCursorScreenPos();
    const ImVec2 bar{static_cast<float>(share) * ImGui::GetContentRegionAvail().x, em(1)};
    ImGui::GetWindowDrawList()->AddRectFilled(at, at + bar, colour(0x56B4E9, 0.35F));
    text(label_of(static_cast<Activity>(line)));
    number_cell(format_seconds(seconds));
    number_cell(fmt::format("{:.1f}%", 100 * share));
    number_cell(signed_seconds(seconds - before), change_rgb(before, seconds));
  }
  ImGui::EndTable();
}

void draw_notes(const Simulated& simulated) {
  if (simulated.plan.programs.front().variants.size() > 1) {
    wrapped("This job's steps differ. The timeline shows the commonest, and the figures are means.", faint_rgb);
  }
  for (const std::string& warning : simulated.notes.warnings) wrapped("Warning: " + warning, bad_rgb);
  if (begin_table("memory", {{"Memory of one GPU at its peak"}, {"Size", 6}})) {
    for (const MemoryLine& line : simulated.memory.items) {
      if (line.bytes == 0) continue;
      std::string name(line.name);
      std::ranges::replace(name, '_', ' ');
      ImGui::TableNextColumn();
      text(name);
      number_cell(format_bytes(line.bytes));
    }
    ImGui::EndTable();
  }
  for (const std::string& assumption : simulated.notes.assumptions) wrapped("Assumed: " + assumption, faint_rgb);
}

void draw_differences(const char* subject, const char* before, const char* after,
                      const std::vector<Difference>& differences) {
  constexpr std::size_t most_rows = 30;
  if (!begin_table(subject, {{subject}, {before, 5}, {after, 5}, {"Change", 5.5F}})) return;
  for (const Difference& row : std::span(differences).first(std::min(differences.size(), most_rows))) {
    ImGui::TableNextColumn();
    text(row.name);
    help(row.name);
    number_cell(format_seconds(row.before));
    number_cell(format_seconds(row.after));
    number_cell(signed_seconds(row.after - row.before), change_rgb(row.before, row.after));
  }
  ImGui::EndTable();
}

}  // namespace stepcast::viewer
