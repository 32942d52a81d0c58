#pragma once

#include <array>
#include <memory>
#include <string_view>
#include <utility>

namespace stepcast {

/// The arithmetic of one update, which no layout changes.
struct Hyperparameters {
  double lr = 1e-3;
  std::array<double, 2> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  double max_grad_norm = 0;  ///< 0 turns clipping off.
  bool bias_correction = true;
  bool adam_w_mode = true;     ///< Decoupled decay, otherwise L2.
  bool grad_averaging = true;  ///< LAMB only.
  bool use_nvlamb = false;     ///< LAMB only.
};

/// A value of any kind's options type, which is plain data. It can also be read as one of that type's bases.
class AnyOptions {
 public:
  AnyOptions() = default;
  template <class Options>
  explicit AnyOptions(Options options) : held_(std::make_unique<Held<Options>>(std::move(options))) {}
  AnyOptions(const AnyOptions& other) : held_(other.held_ ? other.held_->copy() : nullptr) {}
  AnyOptions(AnyOptions&&) = default;
  AnyOptions& operator=(AnyOptions other) {
    held_ = std::move(other.held_);
    return *this;
  }
  ~AnyOptions() = default;

  /// Null where the options are another kind's.
  template <class Options>
  const Options* find() const {
    return dynamic_cast<const Options*>(held_.get());
  }
  template <class Options>
  const Options& as() const {
    return dynamic_cast<const Options&>(*held_);
  }
  template <class Options>
  Options& as() {
    return dynamic_cast<Options&>(*held_);
  }

 private:
  struct Holder {
    virtual ~Holder() = default;
    virtual std::unique_ptr<Holder> copy() const = 0;
  };
  template <class Options>
  struct Held final : Holder, Options {
    explicit Held(Options options) : Options(std::move(options)) {}
    std::unique_ptr<Holder> copy() const override { return std::make_unique<Held>(*this); }
  };

  std::unique_ptr<Holder> held_;
};

struct OptimizerDescriptor;
/// For a job that names none. sim/optimizers defines it.
const OptimizerDescriptor& default_optimizer();

struct Optimizer : AnyOptions {
  Optimizer() : Optimizer(default_optimizer()) {}
  /// With the kind's plain defaults.
  explicit Optimizer(const OptimizerDescriptor& descriptor);

  /// As `optimizer.kind` spells it.
  std::string_view name() const;

  const OptimizerDescriptor* kind;
  Hyperparameters hyper;
};

}  // namespace stepcast
