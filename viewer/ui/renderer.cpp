#include "viewer/ui/renderer.hpp"

#include <GL/gl.h>
#include <imgui.h>
#include <stb_image_write.h>

#include <vector>

#include "sim/base/errors.hpp"

namespace stepcast::viewer {
namespace {

void draw_list(const ImDrawList& list, float height) {
  for (const ImDrawCmd& command : list.CmdBuffer) {
    const ImVec4& clip = command.ClipRect;
    if (command.ElemCount == 0 || clip.z <= clip.x || clip.w <= clip.y) continue;
    glScissor(static_cast<GLint>(clip.x), static_cast<GLint>(height - clip.w), static_cast<GLsizei>(clip.z - clip.x),
              static_cast<GLsizei>(clip.w - clip.y));
    const ImDrawVert& first = list.VtxBuffer[static_cast<int>(command.VtxOffset)];
    glVertexPointer(2, GL_FLOAT, sizeof first, &first.pos);
    glTexCoordPointer(2, GL_FLOAT, sizeof first, &first.uv);
    glColorPointer(4, GL_UNSIGNED_BYTE, sizeof first, &first.col);
    glDrawElements(GL_TRIANGLES, static_cast<GLsizei>(command.ElemCount),
                   sizeof(ImDrawIdx) == 2 ? GL_UNSIGNED_SHORT : GL_UNSIGNED_INT,
                   list.IdxBuffer.Data + command.IdxOffset);
  }
}

}  // namespace

void upload_fonts() {
  unsigned char* pixels = nullptr;
  int width = 0;
  int height = 0;
  ImGui::GetIO().Fonts->GetTexDataAsRGBA32(&pixels, &width, &height);
  ImGui::GetIO().BackendFlags |= ImGuiBackendFlags_RendererHasVtxOffset;
  // It is the only texture, so it stays bound.
  GLuint texture = 0;
  glGenTextures(1, &texture);
  glBindTexture(GL_TEXTURE_2D, texture);
  glTexParameteri(GL_TEXTURE_2D, GL_TEXTURE_MIN_FILTER, GL_LINEAR);
  glTexParameteri(GL_TEXTURE_2D, GL_TEXTURE_MAG_FILTER, GL_LINEAR);
  glTexImage2D(GL_TEXTURE_2D, 0, GL_RGBA, width, height, 0, GL_RGBA, GL_UNSIGNED_BYTE, pixels);
  glEnable(GL_TEXTURE_2D);
  glEnable(GL_BLEND);
  glBlendFunc(GL_SRC_ALPHA, GL_ONE_MINUS_SRC_ALPHA);
  for (const GLenum array : {GL_VERTEX_ARRAY, GL_TEXTURE_COORD_ARRAY, GL_COLOR_ARRAY}) glEnableClientState(array);
}

void render(const ImDrawData& data) {
  const ImVec2 size = data.DisplaySize;
  if (size.x <= 0 || size.y <= 0) return;
  glViewport(0, 0, static_cast<GLsizei>(size.x), static_cast<GLsizei>(size.y));
  glDisable(GL_SCISSOR_TEST);
  glClearColor(1, 1, 1, 1);
  glClear(GL_COLOR_BUFFER_BIT);
  glEnable(GL_SCISSOR_TEST);
  glMatrixMode(GL_PROJECTION);
  glLoadIdentity();
  glOrtho(0, size.x, size.y, 0, -1, 1);
  for (int list = 0; list < data.CmdListsCount; ++list) draw_list(*data.CmdLists[list], size.y);
}

std::string read_png(int width, int height) {
  constexpr int channels = 3;
  const int row_bytes = width * channels;
  std::vector<unsigned char> pixels(static_cast<std::size_t>(row_bytes) * height);
  glPixelStorei(GL_PACK_ALIGNMENT, 1);
  glReadPixels(0, 0, width, height, GL_RGB, GL_UNSIGNED_BYTE, pixels.data());
  std::string png;
  const auto append = [](void* to, void* bytes, int count) {
    static_cast<std::string*>(to)->append(static_cast<const char*>(bytes), count);
  };
  stbi_flip_vertically_on_write(1);
  if (stbi_write_png_to_func(append, &png, width, height, channels, pixels.data(), row_bytes) == 0) {
    throw MachineError("the screenshot could not be encoded");
  }
  return png;
}

}  // namespace stepcast::viewer
