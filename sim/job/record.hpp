#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "sim/base/setting.hpp"

/// What the keys that hold lists of mappings share.
namespace stepcast::fields {

/// A mapping whose keys must all be `known`.
class Record {
 public:
  Record(const Setting& whole, const std::vector<std::string>& known);

  const Setting* find(std::string_view name) const;
  const Setting& need(std::string_view name) const;

 private:
  const Setting& whole_;
  std::vector<Setting> members_;
};

template <class Item, class Write>
Value write_list(const std::vector<Item>& items, Write write) {
  if (items.empty()) return {};
  Value::List list;
  list.reserve(items.size());
  for (const Item& item : items) list.emplace_back(write(item));
  return list;
}

/// The JSON Schema of a list of such mappings.
std::string list_schema(std::string_view required, std::string_view properties);

}  // namespace stepcast::fields
