#include <fmt/core.h>

#include "executor/library/trainer.hpp"
#include "executor/network/launcher.hpp"
#include "executor/network/mpi_network.hpp"
#include "executor/network/thread_network.hpp"
#include "executor/run/backend.hpp"

namespace stepcast {
namespace {

std::unique_ptr<executor::Network> open_network(const DistributedOptimizer::Options& options) {
  // A timeout that makes no sense is refused once the ranks can do so together.
  const double timeout = options.timeout_seconds > 0 ? options.timeout_seconds : executor::default_timeout_seconds;
  if (!options.trains_alone && (options.mpi_communicator || executor::mpi_is_running())) {
    return executor::make_mpi_network(timeout, options.mpi_communicator);
  }
  std::unique_ptr<executor::Network> alone = executor::make_lone_network();
  alone->set_timeout_seconds(timeout);
  return alone;
}

std::unique_ptr<executor::Network> join_ranks(const DistributedOptimizer::Options& options) {
  std::unique_ptr<executor::Network> network = open_network(options);
  const executor::Launched launched = executor::launched_processes();
  if (options.trains_alone || options.mpi_communicator || network->size() > 1 || launched.count <= 1) return network;
  throw InputError(fmt::format(
      "{} is {}, but MPI joins this process to no other, so each would train alone. Start them with the mpirun or "
      "`srun --mpi=pmix` of a build with MPI, and call MPI_Init first; from PyTorch, use stepcast.torch; or set "
      "trains_alone",
      launched.variable, launched.count));
}

}  // namespace

DistributedOptimizer::DistributedOptimizer(const std::vector<Parameter>& parameters, const Options& options)
    : trainer_(std::make_unique<Trainer>(parameters, options, join_ranks(options), [&](executor::Network& network) {
        const auto backend = options.backend == Backend::cpu ? executor::Backend::cpu : executor::Backend::cuda;
        return executor::open_device(backend, network, executor::GpuChoice::current);
      })) {}

DistributedOptimizer::DistributedOptimizer(DistributedOptimizer&& other) noexcept = default;
DistributedOptimizer& DistributedOptimizer::operator=(DistributedOptimizer&& other) noexcept = default;
DistributedOptimizer::~DistributedOptimizer() = default;

const std::vector<std::string>& DistributedOptimizer::warnings() const { return trainer_->warnings(); }
void* DistributedOptimizer::weight(int parameter) const { return trainer_->weight(parameter); }
void* DistributedOptimizer::gradient(int parameter) const { return trainer_->gradient(parameter); }

void DistributedOptimizer::zero_gradients(void* stream) { trainer_->zero_gradients(stream); }
void DistributedOptimizer::wait_for_weight(int parameter, void* stream) {
  trainer_->wait_for_weight(parameter, stream);
}
void DistributedOptimizer::set_accumulating(bool accumulating) { trainer_->set_accumulating(accumulating); }
void DistributedOptimizer::gradient_ready(int parameter, void* stream) { trainer_->gradient_ready(parameter, stream); }
void DistributedOptimizer::set_learning_rate(double rate, std::optional<int> group) {
  trainer_->set_learning_rate(rate, group);
}
void DistributedOptimizer::set_loss_scale(double scale) { trainer_->set_loss_scale(scale); }
void DistributedOptimizer::step(void* stream) { trainer_->step(stream); }
const float* DistributedOptimizer::loss_scale_on_device() const { return trainer_->loss_scale_on_device(); }

DistributedOptimizer::Status DistributedOptimizer::status() { return trainer_->status(); }
void DistributedOptimizer::save(const std::string& path) { trainer_->save(path); }
void DistributedOptimizer::load(const std::string& path, bool drops_state) { trainer_->load(path, drops_state); }

}  // namespace stepcast
