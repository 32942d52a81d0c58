#include "sim/formats/nemo/hydra_config.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "sim/base/document.hpp"
#include "sim/base/text.hpp"

namespace stepcast {
namespace {

constexpr std::size_t longest_path = 256;
constexpr std::size_t max_values = 100'000;
constexpr std::size_t max_work = 16'000'000;  ///< In bytes handled.
constexpr std::size_t work_per_value = 32;
constexpr std::size_t work_per_cycle = 32'000;  ///< Unwinding one costs far more than following it.

struct Unresolved : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// The end of the "${" or other bracket that `text` starts inside, or of its first argument where `stop` is a comma.
std::size_t find_outside_brackets(std::string_view text, char stop) {
  int open = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (open == 0 && text[at] == stop) return at;
    open += (text[at] == '{' || text[at] == '[') - (text[at] == '}' || text[at] == ']');
  }
  return std::string_view::npos;
}

/// The resolvers that NeMo, its launcher and the MLPerf recipes register.
Value calculate(std::string_view resolver, const std::vector<Value>& arguments) {
  std::vector<double> numbers;
  for (const Value& argument : arguments) {
    if (const auto number = parse_number(plain_text(argument))) numbers.push_back(*number);
  }
  double result = NAN;
  if (numbers.size() == 2 && arguments.size() == 2) {
    if (is_listed(resolver, "multiply mul")) result = numbers[0] * numbers[1];
    if (is_listed(resolver, "sum add")) result = numbers[0] + numbers[1];
    if (is_listed(resolver, "subtract sub")) result = numbers[0] - numbers[1];
    if (is_listed(resolver, "divide div")) result = numbers[0] / numbers[1];
    if (is_listed(resolver, "int_div divide_floor floor_div")) result = std::floor(numbers[0] / numbers[1]);
    if (is_listed(resolver, "divide_ceil ceil_div")) result = std::ceil(numbers[0] / numbers[1]);
  }
  if (!std::isfinite(result)) throw Unresolved(fmt::format("${{{}:...}} cannot be worked out", resolver));
  return result == std::floor(result) && std::abs(result) < 0x1p53 ? Value(static_cast<std::int64_t>(result)) : result;
}

class Interpolator {
 public:
  explicit Interpolator(const std::map<std::string, Setting>& leaves) : leaves_(leaves) {}

  Value resolve(const Value& value, const std::string& path, int depth) {
    const auto* text = value.get_if<std::string>();
    work_ += work_per_value + (text ? text->size() : 0);
    if (work_ > max_work) {
      throw InputError(leaves_.at(path).origin, "the interpolations expand past their limit; write the values out");
    }
    if (depth > max_interpolation_depth) {
      work_ += work_per_cycle;
      throw Unresolved(fmt::format("it refers to itself, or through more than the limit of {} interpolations",
                                   max_interpolation_depth));
    }
    if (text) return interpolate(*text, path, depth);
    if (value.get_if<Value::Object>()) return Value::Object{};  // Nothing reads a mapping inside a list.
    const auto* items = value.get_if<Value::List>();
    if (!items) return value;
    Value::List resolved;
    for (const Value& item : *items) resolved.push_back(resolve(item, path, depth + 1));
    return resolved;
  }

 private:
  Value interpolate(std::string_view text, const std::string& path, int depth) {
    if (text == "???") throw Unresolved("it is ???, so give it a value");
    std::string joined;
    for (auto start = text.find("${"); start != std::string_view::npos; start = text.find("${")) {
      const std::size_t size = find_outside_brackets(text.substr(start + 2), '}');
      if (size == std::string_view::npos) throw Unresolved("its ${ is not closed");
      Value inner = evaluate(trim(text.substr(start + 2, size)), path, depth + 1);
      if (joined.empty() && size + 3 == text.size()) return inner;
      joined += std::string(text.substr(0, start)) + plain_text(inner);
      text.remove_prefix(start + size + 3);
    }
    return joined + std::string(text);
  }

  Value evaluate(std::string_view expression, const std::string& path, int depth) {
    const std::size_t colon = find_outside_brackets(expression, ':');
    if (colon == std::string_view::npos) return follow(plain_text(resolve(expression, path, depth)), path, depth);
    const std::string_view resolver = trim(expression.substr(0, colon));
    std::vector<Value> arguments;
    for (std::string_view rest = expression.substr(colon); !rest.empty();) {
      const std::size_t size = std::min(find_outside_brackets(rest.substr(1), ','), rest.size() - 1);
      std::string_view argument = trim(rest.substr(1, size));
      if (argument.size() >= 2 && argument.find_first_of("'\"") == 0)
        argument = argument.substr(1, argument.size() - 2);
      arguments.push_back(resolve(parse_scalar(argument), path, depth));
      rest.remove_prefix(size + 1);
    }
    if (resolver == "oc.decode") return parse_scalar(plain_text(arguments[0]));
    if (resolver == "if" && arguments.size() == 3) return arguments[arguments[0] == Value(true) ? 1 : 2];
    if (resolver != "oc.env" && resolver != "oc.select") return calculate(resolver, arguments);
    // An environment variable is what `--set NAME=VALUE` says, never this process's own.
    const std::string name = plain_text(arguments[0]);
    return arguments.size() > 1 && !find(name, path) ? arguments[1] : follow(name, path, depth);
  }

  const Setting* find(std::string_view reference, const std::string& path) const {
    std::string target = path;
    if (!reference.starts_with('.')) target.clear();
    for (; reference.starts_with('.'); reference.remove_prefix(1)) {
      target.erase(target.find('.') == std::string::npos ? 0 : target.rfind('.'));
    }
    target += (target.empty() ? "" : ".") + lower_case(reference);
    // The launcher mounts each file under a parent key, as in ${training.model.hidden_size}.
    const std::string below = target.substr(target.find('.') + 1);
    for (const std::string& candidate : {target, below.find('.') < below.size() ? below : target}) {
      if (const auto found = leaves_.find(candidate); found != leaves_.end()) return &found->second;
    }
    return nullptr;
  }

  Value follow(const std::string& reference, const std::string& path, int depth) {
    const Setting* target = find(reference, path);
    if (!target) throw Unresolved(fmt::format("${{{0}}} is not in the file; give it with --set {0}=VALUE", reference));
    return resolve(target->value, lower_case(target->key), depth);
  }

  const std::map<std::string, Setting>& leaves_;
  std::size_t work_ = 0;
};

}  // namespace

void HydraConfig::add(const Setting& setting) {
  if (setting.key.size() > longest_path || leaves_.size() >= max_values) {
    throw InputError(setting.origin, fmt::format("the file passes the limit of {} values or of {} characters in a key; "
                                                 "check that it is a NeMo configuration",
                                                 max_values, longest_path));
  }
  if (!setting.value.get_if<Value::Object>()) {
    leaves_.insert_or_assign(lower_case(setting.key), setting);
    return;
  }
  for (const Member& member : *setting.value.get_if<Value::Object>()) {
    const int line = setting.origin.line > 0 ? member.value.line : 0;
    add({setting.key.empty() ? member.key : setting.key + "." + member.key,
         member.value,
         {setting.origin.source, line}});
  }
}

void HydraConfig::remove(const std::string& path) {
  const std::string lowered = lower_case(path);
  std::erase_if(leaves_,
                [&](const auto& leaf) { return leaf.first == lowered || leaf.first.starts_with(lowered + "."); });
}

bool HydraConfig::mentions(const std::string& path) const {
  return leaves_.contains(lower_case(path)) || std::ranges::any_of(leaves_, [&](const auto& leaf) {
           const std::string text = to_json(leaf.second.value);
           return is_listed(text, fmt::format("*{{{0}}}* *:{0}}}* *:{0},*", path));
         });
}

std::vector<std::string> HydraConfig::paths() const {
  std::vector<std::string> all;
  all.reserve(leaves_.size());
  for (const auto& [path, setting] : leaves_) all.push_back(setting.key);
  return all;
}

std::vector<LaunchSettings::Entry> HydraConfig::resolved() const {
  Interpolator interpolator(leaves_);
  std::vector<LaunchSettings::Entry> entries;
  for (const auto& [path, setting] : leaves_) {
    LaunchSettings::Entry& entry = entries.emplace_back(LaunchSettings::Entry{setting});
    // Lists of data files can be very long, and nothing reads them.
    if (path.starts_with("model.data.data_prefix")) continue;
    try {
      entry.setting.value = interpolator.resolve(setting.value, path, 0);
      entry.computed = entry.setting.value != setting.value;
    } catch (const Unresolved& problem) {
      entry.why_unknown = problem.what();
    }
  }
  return entries;
}

}  // namespace stepcast
