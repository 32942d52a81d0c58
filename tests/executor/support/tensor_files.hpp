#pragma once

#include "executor/state/safetensors.hpp"

namespace stepcast::testing {

using Tensors = std::map<std::string, std::vector<float>>;

inline std::string file_of(const Tensors& tensors, const executor::Metadata& metadata = {}) {
  std::vector<executor::NamedSize> sizes;
  std::string data;
  for (const auto& [name, values] : tensors) {
    sizes.push_back({name, std::ssize(values)});
    data.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
  }
  return executor::tensor_file_header(sizes, metadata) + data;
}

inline Tensors tensors_in(const std::filesystem::path& path) {
  executor::TensorFile file(path);
  Tensors tensors;
  for (const auto& [name, entry] : file.entries())
    file.read(name, 0, tensors[name] = std::vector<float>(entry.elements));
  return tensors;
}

}  // namespace stepcast::testing
