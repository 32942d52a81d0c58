#pragma once

#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "sim/base/notes.hpp"
#include "sim/base/setting.hpp"
#include "sim/job/job.hpp"

namespace stepcast::hugging_face {

using Names = std::initializer_list<std::string_view>;

/// A config's keys. One thing goes by different names in different families, so each look-up takes several, and the
/// first that is there and not null wins.
class Config {
 public:
  /// Keys that are already there stay.
  void add(const Setting& object, std::string_view prefix = {});
  const Setting* find(Names names) const;
  int size(Names names, int otherwise = 0) const;
  bool flag(Names names, bool otherwise = false) const;
  std::string word(Names names) const;

 private:
  std::map<std::string, Setting, std::less<>> settings_;
};

/// What a family's code fixes and its config leaves unsaid. Without any, a model is an untied decoder with RMSNorm,
/// rotary positions, a plain MLP and no biases.
enum Trait : unsigned {
  gated = 1U << 0,
  layernorm = 1U << 1,
  learned = 1U << 2,
  tied = 1U << 3,
  qkv_bias = 1U << 4,
  projection_bias = 1U << 5,
  mlp_bias = 1U << 6,
  biased = qkv_bias | projection_bias | mlp_bias,
  qk_norm = 1U << 7,
  one_norm = 1U << 8,
  four_norms = 1U << 9,
  output_bias = 1U << 10,
  encoder = 1U << 11,
  pooler = 1U << 12,
};

/// A model on its way from a config to a draft.
struct Reading {
  Config config;
  Model model;
  bool projection_bias = false;
  bool mlp_bias = false;
  /// The real model's parameters less those that `model` describes: in each layer, and once.
  double layer_surplus = 0;
  double surplus = 0;
  std::vector<std::string> approximations;

  void set_biases(bool present) { model.qkv_bias = projection_bias = mlp_bias = present; }
};

struct Family {
  std::string_view model_types;  ///< Separated by spaces.
  unsigned traits = 0;
  void (*refine)(Reading&) = nullptr;
  std::string_view defaults;  ///< YAML: the sizes that the library takes for those that a config omits.
};

/// Null for an unknown one. Case, dashes and underscores do not count.
const Family* find_family(std::string_view model_type);

}  // namespace stepcast::hugging_face
