#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace stepcast {

struct Member;

/// A JSON or YAML tree whose nodes remember their line. It lets both syntaxes share one reader, and keeps the
/// parsing libraries, which are slow to compile, inside one file each.
class Value {
 public:
  using List = std::vector<Value>;
  using Object = std::vector<Member>;  ///< In the order written.

  Value();
  Value(bool flag);
  Value(std::int64_t integer);
  template <std::integral Integer>
  Value(Integer integer) : Value(static_cast<std::int64_t>(integer)) {}
  Value(double number);
  Value(std::string text);
  Value(std::string_view text);
  Value(const char* text);
  Value(List items);
  Value(Object members);
  Value(const std::vector<std::string>& texts);
  Value(const Value& other);
  Value(Value&& other) noexcept;
  Value& operator=(const Value& other);
  Value& operator=(Value&& other) noexcept;
  ~Value();

  /// The content if it is a T: bool, std::int64_t, double, std::string, List or Object.
  template <class T>
  const T* get_if() const {
    return std::get_if<T>(&content_);
  }
  template <class T>
  T* get_if() {
    return std::get_if<T>(&content_);
  }
  bool is_null() const { return std::holds_alternative<std::monostate>(content_); }

  /// The member named `key`, or null where there is none or this is no object.
  const Value* find(std::string_view key) const;
  /// Follows "a.0.b" through objects and lists. Throws std::out_of_range where the path leads nowhere.
  const Value& at(std::string_view path) const;
  /// The member named `key`, added if missing. Anything but an object becomes an empty one first.
  Value& operator[](std::string_view key);
  /// An integer or a real number. Throws std::bad_variant_access on anything else.
  double number() const;

  /// Numbers compare by value, objects by their members in order; lines are ignored.
  bool operator==(const Value& other) const;

  int line = 0;

 private:
  std::variant<std::monostate, bool, std::int64_t, double, std::string, List, Object> content_;
};

struct Member {
  std::string key;
  Value value;

  bool operator==(const Member&) const = default;
};

}  // namespace stepcast
