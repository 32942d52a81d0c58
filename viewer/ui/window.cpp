#include "viewer/ui/window.hpp"

#include <GLFW/glfw3.h>
#include <imgui.h>

#include <algorithm>
#include <cmath>

#include "sim/base/errors.hpp"
#include "sim/base/files.hpp"
#include "viewer/ui/input.hpp"
#include "viewer/ui/renderer.hpp"

namespace stepcast::viewer {
namespace {

[[noreturn]] void fail_without_display() {
  const char* reason = nullptr;
  glfwGetError(&reason);
  throw MachineError(std::string("no window can be opened here (") + (reason ? reason : "no display") +
                     "). `stepcast simulate FILE --html step.html` writes a page for any browser, and "
                     "`stepcast simulate FILE --timeline` draws in the terminal");
}

struct Glfw {
  Glfw() {
    if (glfwInit() == GLFW_FALSE) fail_without_display();
  }
  Glfw(const Glfw&) = delete;
  Glfw& operator=(const Glfw&) = delete;
  ~Glfw() { glfwTerminate(); }
};

/// It ends with GLFW.
GLFWwindow* open_window(int width, int height) {
  glfwWindowHint(GLFW_SCALE_TO_MONITOR, GLFW_TRUE);
  GLFWwindow* window = glfwCreateWindow(width, height, "stepcast", nullptr, nullptr);
  if (!window) fail_without_display();
  glfwSetWindowSizeLimits(window, 900, 600, GLFW_DONT_CARE, GLFW_DONT_CARE);
  glfwMakeContextCurrent(window);
  glfwSwapInterval(1);
  return window;
}

void load_font(float pixels) {
  ImFontAtlas& fonts = *ImGui::GetIO().Fonts;
  for (const char* folder : {"truetype/dejavu", "dejavu-sans-fonts", "dejavu", "TTF"}) {
    const auto path = std::filesystem::path("/usr/share/fonts") / folder / "DejaVuSans.ttf";
    std::error_code unreadable;
    if (std::filesystem::exists(path, unreadable) && fonts.AddFontFromFileTTF(path.c_str(), pixels)) return;
  }
  ImFontConfig built_in;
  built_in.SizePixels = pixels;
  fonts.AddFontDefault(&built_in);
}

void set_style(float scale) {
  ImGui::StyleColorsLight();
  ImGuiStyle& style = ImGui::GetStyle();
  style.FrameRounding = 3;
  style.FrameBorderSize = 1;
  style.WindowBorderSize = 0;
  style.FramePadding = {6, 3};
  style.Colors[ImGuiCol_WindowBg] = {0.96F, 0.965F, 0.97F, 1};
  style.Colors[ImGuiCol_PopupBg] = {1, 1, 1, 1};
  style.Colors[ImGuiCol_TextDisabled] = {0.38F, 0.41F, 0.45F, 1};
  style.Colors[ImGuiCol_Border] = {0, 0, 0, 0.18F};
  style.Colors[ImGuiCol_Button] = {0.88F, 0.91F, 0.95F, 1};
  style.Colors[ImGuiCol_PlotHistogram] = {0.34F, 0.71F, 0.91F, 1};
  style.ScaleAllSizes(scale);
}

}  // namespace

struct Window::State {
  Glfw glfw;
  GLFWwindow* window;
  std::unique_ptr<ImGuiContext, decltype(&ImGui::DestroyContext)> context{ImGui::CreateContext(),
                                                                          ImGui::DestroyContext};
  Input input{window};
  std::string title;
  double last_frame_seconds = 0;
  int frames_owed = 0;
};

Window::Window(int width, int height) : state_(new State{.window = open_window(width, height)}) {
  float scale = 1;
  glfwGetWindowContentScale(state_->window, &scale, nullptr);
  ImGui::GetIO().IniFilename = nullptr;
  ImGui::GetIO().ConfigInputTextCursorBlink = false;
  constexpr float font_points = 15;
  load_font(std::round(font_points * scale));
  set_style(scale);
  upload_fonts();
  wake();
}

Window::~Window() = default;

bool Window::wait() {
  // ImGui sizes tables and pop-ups from the frame before, so each event is followed by a few frames.
  constexpr int settling_frames = 3;
  const ImGuiIO& io = ImGui::GetIO();
  const bool key_held = std::ranges::find(io.KeysDown, true) != std::end(io.KeysDown);
  if (state_->frames_owed > 0 || key_held) {
    glfwPollEvents();
  } else {
    glfwWaitEvents();
    state_->frames_owed = settling_frames;
  }
  state_->frames_owed = state_->input.pending() ? settling_frames : std::max(state_->frames_owed - 1, 0);
  return glfwWindowShouldClose(state_->window) == GLFW_FALSE;
}

void Window::wake() { glfwPostEmptyEvent(); }

void Window::begin_frame() {
  int width = 0;
  int height = 0;
  int width_in_units = 0;
  glfwGetFramebufferSize(state_->window, &width, &height);
  glfwGetWindowSize(state_->window, &width_in_units, nullptr);
  ImGuiIO& io = ImGui::GetIO();
  io.DisplaySize = {static_cast<float>(width), static_cast<float>(height)};
  const double now = glfwGetTime();
  io.DeltaTime = static_cast<float>(std::max(now - state_->last_frame_seconds, 1e-4));
  state_->last_frame_seconds = now;
  state_->input.feed(io.DisplaySize.x / static_cast<float>(std::max(width_in_units, 1)));
  ImGui::NewFrame();
}

void Window::end_frame(const std::filesystem::path& screenshot) {
  ImGui::Render();
  render(*ImGui::GetDrawData());
  const ImVec2 size = ImGui::GetIO().DisplaySize;
  if (!screenshot.empty()) write_file(screenshot, read_png(static_cast<int>(size.x), static_cast<int>(size.y)));
  glfwSwapBuffers(state_->window);
}

void Window::set_title(const std::string& title) {
  if (title == state_->title) return;
  state_->title = title;
  glfwSetWindowTitle(state_->window, title.c_str());
}

std::vector<std::string> Window::take_dropped_files() { return state_->input.take_dropped_files(); }

}  // namespace stepcast::viewer
