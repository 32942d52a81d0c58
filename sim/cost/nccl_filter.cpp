#include "sim/cost/nccl_filter.hpp"

#include <fmt/core.h>

#include "sim/base/errors.hpp"
#include "sim/base/text.hpp"
#include "sim/job/job.hpp"

namespace stepcast {
namespace {

struct Name {
  std::string_view text;
  unsigned bits;
};

template <class Enum>
constexpr unsigned bit(Enum value) {
  return 1U << static_cast<unsigned>(value);
}

constexpr auto algorithm_names = std::to_array<Name>({{"Ring", bit(Algorithm::ring)},
                                                      {"Tree", bit(Algorithm::tree)},
                                                      {"NVLS", bit(Algorithm::nvls)},
                                                      {"NVLSTree", bit(Algorithm::nvls_tree)},
                                                      {"CollNet", bit(Algorithm::collnet)},
                                                      {"CollNetDirect", bit(Algorithm::collnet)},
                                                      {"CollNetChain", bit(Algorithm::collnet)},
                                                      {"PAT", bit(Algorithm::pat)}});
constexpr auto protocol_names = std::to_array<Name>(
    {{"LL", bit(Protocol::ll)}, {"LL128", bit(Protocol::ll128)}, {"Simple", bit(Protocol::simple)}});
constexpr auto op_names = std::to_array<Name>({{"AllReduce", bit(CollectiveOp::all_reduce)},
                                               {"ReduceScatter", bit(CollectiveOp::reduce_scatter)},
                                               {"AllGather", bit(CollectiveOp::all_gather)},
                                               {"Broadcast", bit(CollectiveOp::broadcast)},
                                               {"Reduce", 0}});

unsigned bits_of(std::string_view variable, std::string_view word, std::span<const Name> names) {
  std::vector<std::string> known;
  for (const Name& name : names) {
    if (lower_case(name.text) == lower_case(trim(word))) return name.bits;
    known.emplace_back(name.text);
  }
  throw InputError(
      fmt::format("env.{} names \"{}\", which NCCL does not know; use {}", variable, trim(word), join(known, ", ")));
}

NcclFilter::Masks parse_masks(std::string_view variable, std::string_view text, std::span<const Name> names) {
  NcclFilter::Masks masks;
  masks.fill(~0U);
  if (text.empty()) return masks;
  for (std::string_view clause : split(text, ';')) {
    unsigned ops = ~0U;
    if (const auto colon = clause.find(':'); colon != std::string_view::npos) {
      ops = bits_of(variable, clause.substr(0, colon), op_names);
      clause.remove_prefix(colon + 1);
    }
    clause = trim(clause);
    if (clause.empty()) continue;
    const bool excludes = clause.starts_with('^');
    unsigned listed = 0;
    for (const std::string_view word : split(clause.substr(excludes ? 1 : 0), ',')) {
      if (!trim(word).empty()) listed |= bits_of(variable, word, names);
    }
    for (std::size_t op = 0; op < masks.size(); ++op) {
      if ((ops & bit(op)) != 0) masks[op] = excludes ? ~listed : listed;
    }
  }
  return masks;
}

}  // namespace

NcclFilter::NcclFilter(const Environment& env)
    : algorithms_(parse_masks("NCCL_ALGO", env.nccl_algo, algorithm_names)),
      protocols_(parse_masks("NCCL_PROTO", env.nccl_proto, protocol_names)) {}

bool NcclFilter::allows(CollectiveOp op, Algorithm algorithm) const {
  return (algorithms_[static_cast<std::size_t>(op)] & bit(algorithm)) != 0;
}

bool NcclFilter::allows(CollectiveOp op, Protocol protocol) const {
  return (protocols_[static_cast<std::size_t>(op)] & bit(protocol)) != 0;
}

void reject_empty_choice(const Environment& env, CollectiveOp op, std::string_view call) {
  std::vector<std::string> settings;
  if (!env.nccl_algo.empty()) settings.push_back("env.NCCL_ALGO=" + env.nccl_algo);
  if (!env.nccl_proto.empty()) settings.push_back("env.NCCL_PROTO=" + env.nccl_proto);
  const bool names_one = env.nccl_algo.find_first_of(":;") == std::string::npos && !env.nccl_algo.empty();
  const std::string fix =
      names_one && op != CollectiveOp::all_reduce
          ? fmt::format("limit it to the all-reduce, as in NCCL_ALGO=\"allreduce:{}\"", env.nccl_algo)
          : "allow Ring and a protocol for it";
  throw InputError(fmt::format("{} leaves no algorithm for {}, so NCCL fails from release 2.24 on; {}, or unset it",
                               join(settings, " with "), call, fix));
}

void require_start_up_collectives(const Environment& env) {
  const NcclFilter filter(env);
  const CollectiveOp op = CollectiveOp::broadcast;
  const bool has_protocol =
      filter.allows(op, Protocol::simple) || filter.allows(op, Protocol::ll) || filter.allows(op, Protocol::ll128);
  if (filter.allows(op, Algorithm::ring) && has_protocol) return;
  reject_empty_choice(env, op, "the broadcast with which a framework starts");
}

}  // namespace stepcast
