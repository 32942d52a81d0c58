#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace stepcast {

inline constexpr std::int64_t max_text_file_bytes = std::int64_t{32} << 20;

/// The file as UTF-8 with "\n" line ends, whatever its byte-order mark, UTF-16 encoding or line ends.
std::string read_text_file(const std::filesystem::path& path);

/// A file that appears whole on `commit`, or not at all: an earlier file of that name survives any failure.
/// A path that cannot be written is an InputError; a failed write, such as a full disk, is a MachineError.
class AtomicFile {
 public:
  explicit AtomicFile(const std::filesystem::path& path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void append(std::string_view bytes);
  /// Replaces bytes that were appended, such as a header with a checksum. A pipe cannot.
  void overwrite(std::int64_t offset, std::string_view bytes);
  void commit();

 private:
  std::filesystem::path path_;
  std::filesystem::path temporary_;  ///< Empty for a pipe or a device, which is written directly.
  int descriptor_ = -1;
};

void write_file(const std::filesystem::path& path, std::string_view content);

}  // namespace stepcast
