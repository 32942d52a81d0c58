#include "sim/base/files.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <random>
#include <utility>

#include "sim/base/decoding.hpp"
#include "sim/base/errors.hpp"

namespace stepcast {
namespace {

namespace fs = std::filesystem;

std::string to_plain_utf8(std::string bytes) {
  // Other bytes stay as they are, since a path in a script need not be UTF-8.
  if (const Encoding encoding = encoding_of(bytes); encoding != Encoding::utf8) {
    append_decoded(std::exchange(bytes, {}), encoding, bytes);
  }
  if (bytes.starts_with("\xef\xbb\xbf")) bytes.erase(0, 3);
  std::size_t kept = std::min(bytes.find('\r'), bytes.size());
  for (std::size_t at = kept; at < bytes.size(); ++at) {
    if (bytes[at] != '\r') {
      bytes[kept++] = bytes[at];
    } else if (bytes[at + 1] != '\n' && bytes[at + 1] != '\r') {
      bytes[kept++] = '\n';
    }
  }
  bytes.resize(kept);
  return bytes;
}

[[noreturn]] void fail_to_write(const fs::path& path) {
  throw MachineError(fmt::format("{}: writing failed: {}", path.string(), std::strerror(errno)));
}

}  // namespace

std::string read_text_file(const fs::path& path) {
  const Origin origin{path.string()};
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) throw InputError(origin, "this is a folder; name a file inside it");
  std::ifstream stream(path, std::ios::binary);
  if (!stream) throw InputError(origin, fmt::format("cannot be read: {}; check the path", std::strerror(errno)));
  std::string bytes;
  std::array<char, 1 << 16> block;
  while (stream.read(block.data(), block.size()) || stream.gcount() > 0) {
    bytes.append(block.data(), stream.gcount());
    if (std::ssize(bytes) > max_text_file_bytes) {
      throw InputError(origin, fmt::format("is larger than the limit of {} MiB for a text file; check the path",
                                           max_text_file_bytes >> 20));
    }
  }
  std::string text = to_plain_utf8(std::move(bytes));
  if (text.find('\0') != std::string::npos) {
    throw InputError(origin, "is a binary file, or UTF-16 without a byte-order mark; give text that is saved as UTF-8");
  }
  return text;
}

AtomicFile::AtomicFile(const fs::path& path) : path_(path) {
  struct stat earlier{};
  const bool exists = ::stat(path.c_str(), &earlier) == 0;
  if (exists && !S_ISREG(earlier.st_mode)) {
    descriptor_ = ::open(path.c_str(), O_WRONLY | O_CLOEXEC);
  } else {
    if (exists) path_ = fs::canonical(path);  // Write through a symbolic link, not over it.
    temporary_ = fmt::format("{}.{:08x}.partial", path_.string(), std::random_device{}());
    descriptor_ = ::open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (exists && descriptor_ >= 0) ::fchmod(descriptor_, earlier.st_mode & 0777);
  }
  if (descriptor_ < 0) {
    throw InputError({path.string()}, fmt::format("cannot be written: {}; choose another path", std::strerror(errno)));
  }
}

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) ::close(descriptor_);
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
}

void AtomicFile::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail_to_write(path_);
    if (written > 0) bytes.remove_prefix(written);
  }
}

void AtomicFile::overwrite(std::int64_t offset, std::string_view bytes) {
  if (::lseek(descriptor_, offset, SEEK_SET) < 0) fail_to_write(path_);
  append(bytes);
  ::lseek(descriptor_, 0, SEEK_END);
}

void AtomicFile::commit() {
  if (temporary_.empty()) return;
  if (::fsync(descriptor_) != 0 || ::close(std::exchange(descriptor_, -1)) != 0 ||
      ::rename(temporary_.c_str(), path_.c_str()) != 0) {
    fail_to_write(path_);
  }
  temporary_.clear();
}

void write_file(const fs::path& path, std::string_view content) {
  AtomicFile file(path);
  file.append(content);
  file.commit();
}

}  // namespace stepcast
