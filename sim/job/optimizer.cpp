#include <algorithm>

#include "sim/base/text.hpp"
#include "sim/job/descriptor.hpp"
#include "sim/job/fields.hpp"

namespace stepcast {

Optimizer::Optimizer(const OptimizerDescriptor& descriptor) : AnyOptions(descriptor.options), kind(&descriptor) {}

std::string_view Optimizer::name() const { return kind->name; }

std::vector<Value> divisors_of(std::int64_t number, const std::function<bool(std::int64_t)>& keep) {
  std::vector<std::int64_t> divisors;
  for (std::int64_t divisor = 1; divisor * divisor <= number; ++divisor) {
    if (number % divisor != 0) continue;
    divisors.push_back(divisor);
    if (divisor * divisor != number) divisors.push_back(number / divisor);
  }
  std::erase_if(divisors, std::not_fn(keep));
  std::ranges::sort(divisors);
  return {divisors.begin(), divisors.end()};
}

namespace fields {
namespace {

using Kinds = std::vector<const OptimizerDescriptor*>;

template <auto Member>
constexpr auto hyper = &at<&Job::optimizer, &Optimizer::hyper, Member>;

/// Another kind starts from its own plain defaults, with the same hyperparameters.
Field kind_choice(const Kinds& kinds) {
  const auto adopt = [](Job& job, const OptimizerDescriptor& kind) {
    if (job.optimizer.kind != &kind) job.optimizer.hyper = std::exchange(job.optimizer, Optimizer(kind)).hyper;
  };
  std::vector<std::string> names;
  names.reserve(kinds.size());
  for (const OptimizerDescriptor* kind : kinds) names.emplace_back(kind->name);
  Field field = choice(
      std::move(names), [=](Job& job, std::size_t index) { adopt(job, *kinds[index]); },
      [=](const Job& job) { return std::ranges::find(kinds, job.optimizer.kind) - kinds.begin(); });
  field.reset = [=](Job& job) { adopt(job, default_optimizer()); };
  return field;
}

Field betas() {
  const auto read = [](Job& job, const Setting& setting) {
    const std::vector<Setting> items = setting.items();
    if (items.size() != 2) setting.reject("two numbers, such as [0.9, 0.999]");
    for (std::size_t index = 0; index < items.size(); ++index) {
      const double beta = items[index].number(0, 1);
      if (beta == 1) items[index].reject("below 1");
      job.optimizer.hyper.betas.at(index) = beta;
    }
  };
  const auto write = [](const Job& job) {
    return Value(Value::List{job.optimizer.hyper.betas[0], job.optimizer.hyper.betas[1]});
  };
  return {read, write, R"({"type": "array", "minItems": 2, "maxItems": 2,
                           "items": {"type": "number", "minimum": 0, "exclusiveMaximum": 1}})",
          resetter(hyper<&Hyperparameters::betas>)};
}

/// The key of one name. It applies to the kinds that list it. For any other job its value is checked and left out.
JobKey key_among(const Kinds& kinds, const std::string& name) {
  Kinds owners;
  std::vector<const JobKey*> keys;
  std::vector<std::string> names;
  for (const OptimizerDescriptor* kind : kinds) {
    const auto key = std::ranges::find(kind->keys, name, &JobKey::name);
    if (key == kind->keys.end()) continue;
    owners.push_back(kind);
    keys.push_back(&*key);
    names.emplace_back(kind->name);
  }
  const auto own = [owners, keys](const Job& job) {
    const auto found = std::ranges::find(owners, job.optimizer.kind);
    return found == owners.end() ? nullptr : keys[found - owners.begin()];
  };
  const JobKey* first = keys.front();
  const auto read = [own, first, owner = owners.front()](Job& job, const Setting& setting) {
    if (const JobKey* key = own(job)) return key->field.read(job, setting);
    Job scratch = blank_job(*owner);
    first->field.read(scratch, setting);
  };
  const auto write = [own, first, owner = owners.front()](const Job& job) {
    return own(job) != nullptr ? own(job)->field.write(job) : first->field.write(blank_job(*owner));
  };
  const auto reset = [own](Job& job) {
    if (const JobKey* key = own(job)) key->field.reset(job);
  };
  const auto idle = [own](const Job& job, int gpus_per_node) {
    return own(job) != nullptr && own(job)->idle ? own(job)->idle(job, gpus_per_node) : Idle();
  };
  return {"optimizer." + name,
          {read, write, first->field.schema, reset},
          first->help,
          {[own](const Job& job) { return own(job) != nullptr; }, "optimizer.kind " + join(names, ", ")},
          idle};
}

}  // namespace

void add_optimizer_keys(std::vector<JobKey>& keys, const Kinds& kinds) {
  const auto add = [&](const std::string& name, Field field, const char* help, Scope scope = {}) {
    keys.push_back({"optimizer." + name, std::move(field), help, std::move(scope)});
  };
  add("kind", kind_choice(kinds), "Which optimizer");
  add("lr", number(hyper<&Hyperparameters::lr>, 0, 1e6), "Learning rate");
  add("betas", betas(), "Decay of the two moments");
  add("eps", number(hyper<&Hyperparameters::eps>, 0, 1e6), "Added to the root of the second moment");
  add("weight_decay", number(hyper<&Hyperparameters::weight_decay>, 0, 1e6), "Weight decay");
  add("max_grad_norm", number(hyper<&Hyperparameters::max_grad_norm>, 0, 1e18), "Clipping limit; 0 is off");
  for (const OptimizerDescriptor* kind : kinds) {
    for (const JobKey& key : kind->keys) {
      if (std::ranges::count(keys, "optimizer." + key.name, &JobKey::name) == 0)
        keys.push_back(key_among(kinds, key.name));
    }
  }
  // Upstream options that a pasted constructor call may hold, and that change neither time nor memory.
  const Field nothing{[](Job&, const Setting&) {}, [](const Job&) { return Value(); }, "{}", [](Job&) {}};
  for (const char* name : {"lock_timeout", "model_parallel", "model_parallel_rank", "sigma_scale"})
    add(name, nothing, "Ignored", {[](const Job&) { return false; }, "the upstream optimizer, where it costs nothing"});
}

}  // namespace fields
}  // namespace stepcast
