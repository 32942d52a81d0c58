#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace stepcast {

/// Adam or LAMB over data-parallel ranks, on your own tensors. See docs/library.md.
///
/// A `stream` is a cudaStream_t; the CPU back end ignores it. One thread uses an optimizer, and every rank makes the
/// same calls of the constructor, `step`, `save` and `load`. Errors are std::runtime_errors. After a failure of the
/// device or of a peer, the optimizer can only be destroyed.
class DistributedOptimizer {
 public:
  enum class Backend { cpu, cuda };
  /// `model` is the job's `training.precision`.
  enum class Type { model, fp32, fp16, bf16 };

  struct Parameter {
    std::string name;
    std::int64_t elements = 0;
    void* weight = nullptr;    ///< In device memory under `cuda`. Rank 0's values go to every rank.
    void* gradient = nullptr;  ///< Not needed if it is frozen, or with `Options::holds_tensors`.
    Type type = Type::model;   ///< Of both.
    int group = 0;
    bool frozen = false;
  };

  /// What a group leaves unset is the job's.
  struct Group {
    std::optional<double> lr = {};
    std::optional<double> weight_decay = {};
    std::optional<std::array<double, 2>> betas = {};
    std::optional<double> eps = {};
    std::optional<bool> bias_correction = {};
  };

  struct Options {
    Backend backend = Backend::cuda;         ///< `cuda` uses the calling thread's current device.
    std::string job_file = {};               ///< Optional: any file that stepcast reads, such as the tuner's result.
    std::vector<std::string> settings = {};  ///< As for `--set`: "optimizer.kind=lamb".
    std::vector<Group> groups = {Group{}};
    /// The optimizer keeps weights and gradients in the model's type, inside its buffers where the settings allow.
    /// Reach them through `weight` and `gradient`; yours give only the first weights.
    bool holds_tensors = false;
    /// Steps without overflow after which the loss scale doubles; an overflow halves it. 0 keeps it fixed.
    int loss_scale_window = 0;
    double timeout_seconds = 600;
    /// As from MPI_Comm_c2f. By default MPI_COMM_WORLD, or a single rank where MPI is not running.
    std::optional<int> mpi_communicator = {};
    /// This process trains a model of its own. Without it, a launcher's other processes that MPI does not reach are an
    /// error.
    bool trains_alone = false;
  };

  struct Status {
    std::int64_t steps = 0;
    std::int64_t skipped_steps = 0;
    bool skipped = false;     ///< The latest step was, since a gradient was not finite.
    float gradient_norm = 0;  ///< Of the latest step: unscaled, before clipping.
    float loss_scale = 1;     ///< For the next backward pass.
  };

  /// List the parameters in the order in which their gradients become ready; a parameter is then known by its index.
  /// Work that writes the weights must have finished.
  DistributedOptimizer(const std::vector<Parameter>& parameters, const Options& options);
  DistributedOptimizer(DistributedOptimizer&& other) noexcept;
  DistributedOptimizer& operator=(DistributedOptimizer&& other) noexcept;
  ~DistributedOptimizer();

  /// About settings that have no effect or were changed to suit the ranks.
  const std::vector<std::string>& warnings() const;
  void* weight(int parameter) const;
  void* gradient(int parameter) const;

  // On a GPU these only queue work.

  void zero_gradients(void* stream = nullptr);
  /// Makes the stream wait for the weight's gather. Needed before each use only where gathers overlap the forward
  /// pass; otherwise `step` has made its stream wait.
  void wait_for_weight(int parameter, void* stream = nullptr);
  /// While set, `gradient_ready` starts no reduction, so that micro-batches add up in the gradients.
  void set_accumulating(bool accumulating);
  /// The stream's work so far completes the gradient, whose reduction may start. Leave it alone until `step`.
  void gradient_ready(int parameter, void* stream = nullptr);
  /// Of one group, or of all.
  void set_learning_rate(double rate, std::optional<int> group = {});
  /// Reduces what is left, clips and updates, after the stream's work so far; the stream then waits for it.
  /// Gradients that were not announced count as they stand, but a parameter that no rank announced and whose gradient
  /// is all zeros is left alone. All gradients are undefined afterwards.
  void step(void* stream = nullptr);
  /// One fp32 in device memory, for a backward pass that must not wait for `status`.
  const float* loss_scale_on_device() const;

  // These wait for the device. Call them between steps.

  Status status();
  /// The factor that the next gradients carry.
  void set_loss_scale(double scale);
  /// A checkpoint that loads under any settings and number of ranks.
  void save(const std::string& path);
  /// State that these settings would leave out or round is an error, unless `drops_state`.
  void load(const std::string& path, bool drops_state = false);

  class Trainer;

 private:
  std::unique_ptr<Trainer> trainer_;
};

}  // namespace stepcast
