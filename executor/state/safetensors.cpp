#include "executor/state/safetensors.hpp"

#include <fmt/core.h>

#include <bit>
#include <cerrno>
#include <cstring>
#include <optional>

#include "kernels/cpu/run.hpp"
#include "sim/base/document.hpp"
#include "sim/base/errors.hpp"
#include "sim/base/json.hpp"
#include "sim/base/text.hpp"
#include "sim/base/units.hpp"

namespace stepcast::executor {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr std::int64_t length_bytes = 8;
constexpr std::uint64_t largest_header_bytes = 100'000'000;  ///< The format's own limit.

std::optional<kernels::Type> type_named(std::string_view dtype) {
  if (dtype == "F32") return kernels::Type::fp32;
  if (dtype == "F16") return kernels::Type::fp16;
  if (dtype == "BF16") return kernels::Type::bf16;
  return std::nullopt;
}

std::optional<std::vector<std::int64_t>> counts_in(const Value* value) {
  const auto* items = value != nullptr ? value->get_if<Value::List>() : nullptr;
  if (items == nullptr) return std::nullopt;
  std::vector<std::int64_t> counts;
  for (const Value& item : *items) {
    const auto* count = item.get_if<std::int64_t>();
    if (count == nullptr || *count < 0) return std::nullopt;
    counts.push_back(*count);
  }
  return counts;
}

std::optional<TensorFile::Entry> entry_of(const Value& value) {
  const Value* dtype = value.find("dtype");
  const auto shape = counts_in(value.find("shape"));
  const auto offsets = counts_in(value.find("data_offsets"));
  if (dtype == nullptr || dtype->get_if<std::string>() == nullptr || !shape || !offsets || offsets->size() != 2)
    return {};
  TensorFile::Entry entry{*dtype->get_if<std::string>(), 1, offsets->front(), offsets->back()};
  for (const std::int64_t extent : *shape) {
    if (__builtin_mul_overflow(entry.elements, extent, &entry.elements)) return {};
  }
  const auto type = type_named(entry.dtype);
  const std::int64_t bytes = entry.end - entry.begin;
  if (bytes < 0 || (type && (bytes % bytes_of(*type) != 0 || bytes / bytes_of(*type) != entry.elements))) return {};
  return entry;
}

}  // namespace

TensorFile::TensorFile(const std::filesystem::path& path) : name_(path.string()) {
  std::error_code error;
  const auto file_bytes = static_cast<std::int64_t>(std::filesystem::file_size(path, error));
  if (error) throw InputError({name_}, fmt::format("cannot be read: {}; name a safetensors file", error.message()));
  stream_.open(path, std::ios::binary);
  if (!stream_)
    throw InputError({name_}, fmt::format("cannot be read: {}; check its permissions", std::strerror(errno)));
  read_header(file_bytes);
}

void TensorFile::read_header(std::int64_t file_bytes) {
  const auto truncated = [&](std::int64_t needed) {
    return InputError({name_}, fmt::format("is truncated: it has {} bytes, but its header describes {}; copy it again",
                                           format_count(file_bytes), format_count(needed)));
  };
  std::uint64_t length = 0;
  if (!stream_.read(reinterpret_cast<char*>(&length), length_bytes) || length > largest_header_bytes ||
      stream_.peek() != '{') {
    throw InputError({name_}, "is no safetensors file; write one with safetensors.torch.save_file");
  }
  data_begin_ = length_bytes + static_cast<std::int64_t>(length);
  if (data_begin_ > file_bytes) throw truncated(data_begin_);
  data_bytes_ = file_bytes - data_begin_;
  std::string text(length, ' ');
  stream_.read(text.data(), std::ssize(text));

  const Value header = parse_tensor_file_json(text, name_ + " (its header)");
  std::int64_t needed = 0;
  for (const auto& [key, value] : *header.get_if<Value::Object>()) {
    if (key == "__metadata__") {
      const auto* members = value.get_if<Value::Object>();
      for (const Member& member : members != nullptr ? *members : Value::Object{}) {
        if (const auto* content = member.value.get_if<std::string>()) metadata_[member.key] = *content;
      }
      continue;
    }
    const auto entry = entry_of(value);
    if (!entry) throw InputError({name_}, fmt::format("the header's entry for \"{}\" is damaged; copy it again", key));
    entries_[key] = *entry;
    needed = std::max(needed, entry->end);
  }
  if (needed > data_bytes_) throw truncated(std::min(needed, INT64_MAX - data_begin_) + data_begin_);
}

void TensorFile::require(const std::string& tensor, std::int64_t elements) const {
  const auto found = entries_.find(tensor);
  if (found == entries_.end()) {
    std::vector<std::string> names;
    names.reserve(entries_.size());
    for (const auto& [known, entry] : entries_) names.push_back(known);
    const auto nearest = names.empty() ? "none" : nearest_word(tensor, names).value_or(names.front());
    throw InputError({name_}, fmt::format("has no tensor \"{}\" (it has {} such as \"{}\"); use the file of this model",
                                          tensor, names.size(), nearest));
  }
  const Entry& entry = found->second;
  if (!type_named(entry.dtype)) {
    throw InputError({name_}, fmt::format("\"{}\" is {}; store it as F32", tensor, entry.dtype));
  }
  if (entry.elements != elements) {
    throw InputError({name_}, fmt::format("\"{}\" has {} elements, but the model's has {}; use the file of this model",
                                          tensor, format_count(entry.elements), format_count(elements)));
  }
}

void TensorFile::read_data(std::int64_t begin, std::span<std::byte> bytes) {
  if (!stream_.seekg(data_begin_ + begin).read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes))) {
    throw InputError({name_}, "reading failed part of the way; leave the file as it is while stepcast runs");
  }
}

void TensorFile::read(const std::string& tensor, std::int64_t first, std::span<float> values) {
  const Entry& entry = entries_.at(tensor);
  const kernels::Type type = *type_named(entry.dtype);
  const std::int64_t begin = entry.begin + first * bytes_of(type);
  if (type == kernels::Type::fp32) return read_data(begin, std::as_writable_bytes(values));
  narrow_.resize(values.size() * bytes_of(type));
  read_data(begin, narrow_);
  kernels::cpu::convert(
      {.input = narrow_.data(), .output = values.data(), .elements = std::ssize(values), .formats = {.input = type}});
}

std::string tensor_file_header(std::span<const NamedSize> tensors, const Metadata& metadata) {
  Value::Object members;
  if (!metadata.empty()) {
    Value::Object texts;
    for (const auto& [key, text] : metadata) texts.push_back({key, text});
    members.push_back({"__metadata__", std::move(texts)});
  }
  std::int64_t end = 0;
  for (const auto& [name, elements] : tensors) {
    const std::int64_t begin = end;
    end += elements * std::int64_t{sizeof(float)};
    members.push_back({name, Value::Object{{"dtype", "F32"},
                                           {"shape", Value::List{Value(elements)}},
                                           {"data_offsets", Value::List{Value(begin), Value(end)}}}});
  }
  std::string text = to_json(std::move(members));
  text.resize(round_up(std::ssize(text), length_bytes), ' ');
  const std::uint64_t length = text.size();
  if (length > largest_header_bytes) {
    throw InputError(fmt::format(
        "{} tensors need a header of {} bytes, and a safetensors file allows {}; list fewer tensors, or shorten their "
        "names",
        format_count(std::ssize(tensors)), format_count(std::ssize(text)), format_count(largest_header_bytes)));
  }
  return std::string(reinterpret_cast<const char*>(&length), length_bytes) + text;
}

}  // namespace stepcast::executor
