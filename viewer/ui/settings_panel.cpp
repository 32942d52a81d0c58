#include "viewer/ui/settings_panel.hpp"

#include <GLFW/glfw3.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "sim/base/document.hpp"
#include "sim/base/text.hpp"
#include "sim/job/options.hpp"
#include "viewer/ui/widgets.hpp"

namespace stepcast::viewer {
namespace {

constexpr std::array<const char*, 7> sections{"cluster", "optimizer", "parallel", "batch", "training", "env", "model"};

/// They change the arithmetic and never the time, so only the filter shows them.
constexpr std::array<std::string_view, 11> arithmetic_only{"lr",
                                                           "betas",
                                                           "eps",
                                                           "weight_decay",
                                                           "bias_correction",
                                                           "adam_w_mode",
                                                           "grad_averaging",
                                                           "use_nvlamb",
                                                           "verbose",
                                                           "amsgrad",
                                                           "step_supports_amp_scaling"};

float field_width() { return em(8.6F); }

/// Twice or half the number, since sizes and counts go in powers of two.
std::string stepped(const std::string& value, bool upwards) {
  const double number = parse_number(value).value_or(0);
  if (upwards) return fmt::format("{}", number > 0 ? 2 * number : 1);
  return number == std::floor(number) && number >= 1 ? fmt::format("{}", std::ceil(number / 2))
                                                     : fmt::format("{}", number / 2);
}

bool draw_choice(const std::vector<std::string>& choices, std::string& value) {
  bool changed = false;
  if (!ImGui::BeginCombo("##choice", value.c_str(), ImGuiComboFlags_HeightLarge)) return false;
  for (const std::string& choice : choices) {
    if (!ImGui::Selectable(choice.c_str(), choice == value)) continue;
    value = choice;
    changed = true;
  }
  ImGui::EndCombo();
  return changed;
}

std::string value_in(const Document& document, const JobKey& key) {
  return typed(key.field.write(document.simulated->job));
}

}  // namespace

SettingsPanel::Entry SettingsPanel::entry_of(const JobKey& key) {
  if (key.name == "cluster.topology") return {&key, Widget::choice, preset_names()};
  const Value schema = parse_json(key.field.schema, key.name);
  if (const Value* names = schema.find("enum")) {
    Entry entry{&key, Widget::choice};
    for (const Value& name : *names->get_if<Value::List>()) entry.choices.push_back(typed(name));
    return entry;
  }
  const std::string type = schema.find("type") ? typed(schema.at("type")) : "";
  return {&key, type == "boolean"                       ? Widget::flag
                : type == "integer" || type == "number" ? Widget::number
                                                        : Widget::text};
}

SettingsPanel::SettingsPanel() {
  for (const JobKey& key : job_keys()) {
    if (key.name != "model.tensors") entries_.push_back(entry_of(key));
  }
}

bool SettingsPanel::shows(const Entry& entry, const Session& session) const {
  const JobKey& key = *entry.key;
  if (!key.applies_to(session.current()->simulated->job) && !session.edits().contains(key.name)) return false;
  if (!filter_.empty()) return contains(lower_case(key.name), lower_case(filter_));
  return std::ranges::find(arithmetic_only, key.short_name()) == arithmetic_only.end();
}

bool SettingsPanel::draw_name(const Entry& entry, std::string& value, bool edited) {
  const bool drags = entry.widget == Widget::number && parse_number(value);
  const ImVec2 at = ImGui::GetCursorScreenPos();
  const float width =
      std::max(ImGui::GetContentRegionAvail().x - field_width() - ImGui::GetStyle().ItemSpacing.x, 1.0F);
  ImGui::InvisibleButton("name", {width, ImGui::GetFrameHeight()});
  draw_text(at + ImVec2{0, ImGui::GetStyle().FramePadding.y}, entry.key->short_name(), edited ? accent_rgb : ink_rgb,
            width);
  if (!ImGui::IsItemActive()) {
    help(fmt::format("{}\n{}{}", entry.key->name, entry.key->help,
                     drags ? "\nDrag sideways to double or halve it." : ""));
    return false;
  }
  const float dragged = ImGui::GetMouseDragDelta().x;
  if (!drags || std::abs(dragged) < em(2)) return false;
  ImGui::ResetMouseDragDelta();
  value = stepped(value, dragged > 0);
  return true;
}

bool SettingsPanel::draw_widget(const Entry& entry, std::string& value) {
  if (entry.widget == Widget::flag) {
    bool on = value == "true";
    if (!ImGui::Checkbox("##flag", &on)) return false;
    value = on ? "true" : "false";
    return true;
  }
  const float button = ImGui::GetFrameHeight();
  ImGui::SetNextItemWidth(entry.widget == Widget::number ? field_width() - 2 * (button + 2) : field_width());
  if (entry.widget == Widget::choice) return draw_choice(entry.choices, value);
  if (std::exchange(focuses_first_field_, false)) ImGui::SetKeyboardFocusHere();
  bool changed = ImGui::InputTextWithHint("##value", "default", &value, ImGuiInputTextFlags_AutoSelectAll);
  if (entry.widget != Widget::number) return changed;
  ImGui::BeginDisabled(!parse_number(value));
  for (const bool upwards : {false, true}) {
    ImGui::SameLine(0, 2);
    if (ImGui::Button(upwards ? "+" : "-", {button, button})) {
      value = stepped(value, upwards);
      changed = true;
    }
    help(upwards ? "Double" : "Halve");
  }
  ImGui::EndDisabled();
  return changed;
}

void SettingsPanel::draw_entry(const Entry& entry, Session& session) {
  const JobKey& key = *entry.key;
  const auto edit = session.edits().find(key.name);
  const bool edited = edit != session.edits().end();
  std::string value = edited ? edit->second : value_in(*session.current(), key);
  ImGui::PushID(key.name.c_str());
  bool changed = draw_name(entry, value, edited);
  ImGui::SameLine();
  changed |= draw_widget(entry, value);
  if (session.problem() && session.problem()->key == key.name) {
    wrapped(session.problem()->message, bad_rgb);
    problem_shown_ = true;
  }
  const std::string before = edited ? value_in(*session.baseline(), key) : "";
  if (changed) {
    session.edit(key.name, value);
  } else if (edited && link("    back to " + (before.empty() ? "the default" : before))) {
    session.revert(key.name);
  }
  ImGui::PopID();
}

void SettingsPanel::draw(Session& session) {
  if (ImGui::GetIO().KeyCtrl && ImGui::IsKeyPressed(GLFW_KEY_K, false)) ImGui::SetKeyboardFocusHere();
  ImGui::SetNextItemWidth(-1);
  focuses_first_field_ =
      ImGui::InputTextWithHint("##filter", "Find a setting (Ctrl+K)", &filter_,
                               ImGuiInputTextFlags_EnterReturnsTrue | ImGuiInputTextFlags_AutoSelectAll);
  // A problem whose setting is out of sight still has to be seen.
  const auto& problem = session.problem();
  if (!std::exchange(problem_shown_, false) && problem && !problem->key.empty()) wrapped(problem->message, bad_rgb);

  ImGui::BeginChild("settings");
  for (const char* section : sections) {
    const auto belongs = [&](const Entry& entry) { return entry.key->section() == section && shows(entry, session); };
    if (std::ranges::none_of(entries_, belongs)) continue;
    const bool starts_open = section == sections[0] || section == sections[1];
    if (!filter_.empty()) {
      text(section, faint_rgb);
    } else if (!ImGui::CollapsingHeader(section, starts_open ? ImGuiTreeNodeFlags_DefaultOpen : 0)) {
      continue;
    }
    for (const Entry& entry : entries_) {
      if (belongs(entry)) draw_entry(entry, session);
    }
  }
  ImGui::EndChild();
}

}  // namespace stepcast::viewer
