#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace stepcast::executor {

using Metadata = std::map<std::string, std::string>;

/// A safetensors file, read piece by piece. Every problem is an InputError that names the file.
class TensorFile {
 public:
  struct Entry {
    std::string dtype;
    std::int64_t elements = 0;
    std::int64_t begin = 0;  ///< In bytes, within the data.
    std::int64_t end = 0;
  };

  explicit TensorFile(const std::filesystem::path& path);

  const std::string& name() const { return name_; }
  const Metadata& metadata() const { return metadata_; }
  const std::map<std::string, Entry>& entries() const { return entries_; }
  std::int64_t data_bytes() const { return data_bytes_; }

  /// Throws unless the file has the tensor, in any shape of so many elements, as F32, F16 or BF16.
  void require(const std::string& tensor, std::int64_t elements) const;
  /// Reads a tensor that `require` accepted, from its element `first`.
  void read(const std::string& tensor, std::int64_t first, std::span<float> values);
  void read_data(std::int64_t begin, std::span<std::byte> bytes);

 private:
  void read_header(std::int64_t file_bytes);

  std::string name_;
  std::ifstream stream_;
  std::int64_t data_begin_ = 0;
  std::int64_t data_bytes_ = 0;
  Metadata metadata_;
  std::map<std::string, Entry> entries_;
  std::vector<std::byte> narrow_;
};

struct NamedSize {
  std::string name;
  std::int64_t elements = 0;
};

/// What precedes the data in a file of flat F32 tensors, which follow in this order. Throws an InputError where no
/// reader would open it.
std::string tensor_file_header(std::span<const NamedSize> tensors, const Metadata& metadata = {});

}  // namespace stepcast::executor
