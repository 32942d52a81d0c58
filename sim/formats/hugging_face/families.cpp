#include "sim/formats/hugging_face/families.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "sim/base/text.hpp"

// The facts here are those of the modelling code of the transformers library, version 4.57.

namespace stepcast::hugging_face {
namespace {

double gated_mlp_parameters(const Model& model, double width) { return 3 * width * model.hidden; }

void falcon(Reading& reading) {
  const Config& config = reading.config;
  const bool new_decoder = config.flag({"new_decoder_architecture"}) || config.find({"n_head_kv"});
  if (new_decoder) {
    reading.model.norms_per_layer = config.size({"num_ln_in_parallel_attn"}, 2);
  } else {
    reading.model.kv_heads = config.flag({"multi_query"}, true) ? 1 : reading.model.heads;
    reading.model.norms_per_layer = config.flag({"parallel_attn"}, true) ? 1 : 2;
  }
}

void big_code(Reading& reading) {
  reading.model.kv_heads = reading.config.flag({"multi_query"}, true) ? 1 : reading.model.heads;
}

void opt(Reading& reading) {
  Model& model = reading.model;
  reading.surplus += 2.0 * model.hidden;  // The position table has two spare rows.
  if (!reading.config.flag({"do_layer_norm_before"}, true)) reading.surplus -= 2.0 * model.hidden;
  const double width = reading.config.size({"word_embed_proj_dim"}, model.hidden);
  if (width == model.hidden) return;
  reading.surplus += (width - model.hidden) * model.vocab + 2 * width * model.hidden;
  reading.approximations.emplace_back("its narrow embedding is taken to have the hidden size");
}

void bloom(Reading& reading) { reading.surplus += 2.0 * reading.model.hidden; }  // The embedding's own norm.

void mpt(Reading& reading) {
  const Config& config = reading.config;
  const bool biases = !config.flag({"no_bias"}, true);
  reading.set_biases(biases);
  reading.model.norm = biases ? Norm::layernorm : Norm::rmsnorm;
  const Setting* ratio = config.find({"expansion_ratio"});
  if (ratio) reading.model.ffn = static_cast<int>(ratio->positive(64) * reading.model.hidden);
  const bool learns = config.flag({"learned_pos_emb"}, true) && !config.flag({"attn_config.alibi"}, true) &&
                      !config.flag({"attn_config.rope"});
  reading.model.positions = learns ? Positions::learned : Positions::rope;
}

void olmo(Reading& reading) { reading.model.norms_per_layer = 0; }  // Its norms have no weights.

/// Queries and keys are normalised by weights that differ from head to head.
void wide_qk_norm(Reading& reading) {
  const Model& model = reading.model;
  reading.model.qk_norm = true;
  reading.layer_surplus += (model.heads + model.kv_heads - 2.0) * model.head_dim;
}

void cohere(Reading& reading) {
  if (reading.model.qk_norm) wide_qk_norm(reading);
}

void stable_lm(Reading& reading) {
  if (reading.config.flag({"use_parallel_residual"})) reading.model.norms_per_layer = 1;
  if (!reading.model.qk_norm) return;
  wide_qk_norm(reading);
  reading.layer_surplus -= 2.0 * reading.model.head_dim;  // Unlike its other norms, these have no bias.
}

void first_qwen(Reading& reading) {
  reading.model.ffn /= 2;  // Its size counts the gate too.
  reading.set_biases(!reading.config.flag({"no_bias"}, true));
  reading.model.qkv_bias = true;
}

/// Its `attention_bias` leaves the output projection out.
void glm(Reading& reading) {
  reading.projection_bias = false;
  if (reading.config.flag({"multi_query_attention"})) {
    reading.model.kv_heads = reading.config.size({"multi_query_group_num"}, 1);
  }
}

/// Experts that every token visits have no key, so their work is added to `topk`.
void add_shared_experts(Reading& reading, double width) {
  Model& model = reading.model;
  if (model.experts == 0 || width == 0) return;
  reading.layer_surplus += gated_mlp_parameters(model, width);
  model.topk = static_cast<int>(std::min<double>(model.experts, model.topk + std::round(width / model.ffn)));
  reading.approximations.push_back(fmt::format("its shared experts count as routed ones, making topk {}", model.topk));
}

/// Every layer is modelled alike, so `dense` layers are modelled with the experts that they lack.
void add_dense_layers(Reading& reading, int dense, double width, double shared_width) {
  const Model& model = reading.model;
  if (model.experts == 0 || dense <= 0) return;
  const double experts_width = static_cast<double>(model.experts) * model.ffn + shared_width;
  reading.surplus += dense * (gated_mlp_parameters(model, width - experts_width) - 1.0 * model.experts * model.hidden);
  reading.approximations.push_back(fmt::format("its {} dense layers are modelled with experts", dense));
}

void qwen_experts(Reading& reading) {
  const Config& config = reading.config;
  const int shared = config.size({"shared_expert_intermediate_size"});
  add_shared_experts(reading, shared);
  const Setting* listed = config.find({"mlp_only_layers"});
  const int sparse = reading.model.layers / std::max(1, config.size({"decoder_sparse_step"}, 1));
  const int dense = reading.model.layers - sparse + (listed ? static_cast<int>(listed->items().size()) : 0);
  add_dense_layers(reading, std::min(dense, reading.model.layers), config.size({"intermediate_size"}), shared);
  if (shared == 0) return;
  reading.layer_surplus += reading.model.hidden;  // The shared expert's gate.
  reading.surplus -= 1.0 * dense * reading.model.hidden;
}

/// Stands in for latent attention with grouped queries, which come closest to it in both weights and work.
void latent_attention(Reading& reading) {
  constexpr int stand_in_groups = 8;
  const Config& config = reading.config;
  Model& model = reading.model;
  const double rotary = config.size({"qk_rope_head_dim"});
  const double plain = config.size({"qk_nope_head_dim"});
  const double q_rank = config.size({"q_lora_rank"});
  const double kv_rank = config.size({"kv_lora_rank"});
  model.head_dim = config.size({"v_head_dim"}, model.head_dim);
  model.kv_heads = std::gcd(model.heads, stand_in_groups);
  const double query_width = model.heads * (rotary + plain);
  const double queries = q_rank > 0 ? q_rank * (model.hidden + 1 + query_width) : model.hidden * query_width;
  const double keys_values = model.hidden * (kv_rank + rotary) + kv_rank * (1 + model.heads * (plain + model.head_dim));
  reading.layer_surplus += queries + keys_values - (model.heads + 2.0 * model.kv_heads) * model.head_dim * model.hidden;
  reading.approximations.emplace_back("its latent attention is modelled as grouped-query attention");
}

void deepseek(Reading& reading) {
  const Config& config = reading.config;
  if (config.find({"kv_lora_rank"})) latent_attention(reading);
  const double shared = static_cast<double>(config.size({"n_shared_experts"})) * reading.model.ffn;
  add_shared_experts(reading, shared);
  add_dense_layers(reading, std::min(config.size({"first_k_dense_replace"}), reading.model.layers),
                   config.size({"intermediate_size"}), shared);
}

void glm_experts(Reading& reading) {
  glm(reading);
  deepseek(reading);
}

void llama4(Reading& reading) {
  Model& model = reading.model;
  model.qk_norm = false;  // It has no weights.
  const int step = std::clamp(reading.config.size({"interleave_moe_layer_step"}, 1), 1, model.layers);
  add_shared_experts(reading, model.ffn);
  if (step == 1 || model.experts == 0) return;
  const int dense = model.layers - model.layers / step;
  const int spread = std::max(model.topk, model.experts / step);
  const double expert = gated_mlp_parameters(model, model.ffn) + model.hidden;
  const double dense_width = reading.config.size({"intermediate_size_mlp"});
  reading.surplus += expert * (1.0 * (model.layers - dense) * model.experts - 1.0 * model.layers * spread) +
                     dense * gated_mlp_parameters(model, dense_width - model.ffn);
  model.experts = spread;
  reading.approximations.push_back(fmt::format("its experts are spread over all layers, {} in each", spread));
}

void gpt_oss(Reading& reading) {
  reading.layer_surplus += reading.model.experts + reading.model.heads;  // The router's bias and the attention sinks.
}

void dbrx(Reading& reading) {
  const Config& config = reading.config;
  reading.model.kv_heads = config.size({"attn_config.kv_n_heads"}, 1);
  reading.model.ffn = config.size({"ffn_config.ffn_hidden_size"}, reading.model.ffn);
  reading.model.experts = config.size({"ffn_config.moe_num_experts"}, 4);
  reading.model.topk = config.size({"ffn_config.moe_top_k"}, 1);
}

constexpr unsigned gpt2_like = layernorm | learned | tied | biased;
constexpr std::string_view llama_sizes =
    "{hidden_size: 4096, intermediate_size: 11008, num_hidden_layers: 32, num_attention_heads: 32, vocab_size: 32000}";
constexpr std::string_view mistral_sizes =
    "{hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32, num_attention_heads: 32, vocab_size: 32000, "
    "num_key_value_heads: 8}";
constexpr std::string_view gemma_sizes = "{head_dim: 256, vocab_size: 256000, max_position_embeddings: 8192}";
constexpr std::string_view gemma3_sizes =
    "{head_dim: 256, vocab_size: 262208, max_position_embeddings: 131072, num_attention_heads: 8, "
    "num_key_value_heads: 4}";

// A LayerNorm without a bias is listed as RMSNorm, which has the same weights and traffic.
constexpr auto families = std::to_array<Family>({
    {"llama", gated, nullptr, llama_sizes},
    {"mistral ministral mixtral", gated, nullptr, mistral_sizes},
    {"phi3 granite granitemoe internlm2 internlm3 baichuan yi exaone aquila", gated},
    {"smollm3 minicpm", gated | tied},
    {"gemma", gated | tied, nullptr, gemma_sizes},
    {"gemma2", gated | tied | four_norms, nullptr, gemma_sizes},
    {"gemma3 gemma3_text", gated | tied | four_norms | qk_norm, nullptr, gemma3_sizes},
    {"qwen", gated, first_qwen},
    {"qwen2 qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text", gated | qkv_bias},
    {"qwen2_moe", gated | qkv_bias, qwen_experts},
    {"qwen3 qwen3_vl_text", gated | qk_norm, nullptr, "{head_dim: 128}"},
    {"qwen3_moe qwen3_vl_moe_text", gated | qk_norm, qwen_experts},
    {"deepseek deepseek_v2 deepseek_v3 kimi_k2", gated, deepseek},
    {"llama4_text", gated, llama4},
    {"gpt_oss", gated | biased, gpt_oss},
    {"dbrx", gated, dbrx},
    {"glm", gated | qkv_bias, glm},
    {"glm4", gated | qkv_bias | four_norms, glm},
    {"chatglm", gated, glm},
    {"glm4_moe", gated, glm_experts},
    {"olmo", gated, olmo},
    {"olmo2 olmo3 olmoe", gated, wide_qk_norm},
    {"cohere cohere2", gated | tied | one_norm, cohere},
    {"stablelm", gated | layernorm, stable_lm},
    {"phimoe", gated | layernorm},
    {"phi", layernorm | biased | one_norm | output_bias},
    {"nemotron", layernorm},
    {"gpt2", gpt2_like},
    {"gpt_bigcode", gpt2_like, big_code},
    {"gpt_neo", layernorm | learned | tied | projection_bias | mlp_bias},
    {"gpt_neox", layernorm | biased},
    {"gptj codegen", layernorm | mlp_bias | one_norm | output_bias},
    {"opt", gpt2_like, opt},
    {"bloom", layernorm | tied | biased, bloom, "{seq_length: 2048}"},
    {"mpt", tied, mpt},
    {"falcon RefinedWeb RefinedWebModel", layernorm | tied, falcon, "{max_position_embeddings: 2048}"},
    {"starcoder2", layernorm | tied | biased},
    {"bert roberta xlm-roberta camembert megatron-bert", gpt2_like | encoder | pooler, nullptr, "{type_vocab_size: 2}"},
    {"distilbert", gpt2_like | encoder},
    {"modernbert", gated | tied | encoder},
});

std::string plain_name(std::string_view name) {
  std::string plain = lower_case(name);
  std::erase_if(plain, [](char letter) { return letter == '_' || letter == '-'; });
  return plain;
}

}  // namespace

const Family* find_family(std::string_view model_type) {
  const std::string wanted = plain_name(model_type);
  for (const Family& family : families) {
    for (const std::string_view name : split(family.model_types, ' ')) {
      if (plain_name(name) == wanted) return &family;
    }
  }
  return nullptr;
}

}  // namespace stepcast::hugging_face
