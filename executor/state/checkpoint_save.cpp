#include <fmt/core.h>

#include <algorithm>
#include <exception>
#include <optional>

#include "executor/state/checkpoint.hpp"
#include "executor/state/checkpoint_format.hpp"
#include "executor/state/host_copy.hpp"
#include "executor/state/sparse_state.hpp"
#include "executor/step/shard.hpp"
#include "sim/base/files.hpp"

namespace stepcast::executor {
namespace {

class Saver {
 public:
  Saver(Rank& rank, const kernels::Counters& counters)
      : rank_(rank), copy_(rank.device), wholes_(whole_tensors(rank.plan)), counters_(counters), checksum_(counters) {
    for (const Program& program : rank.plan.programs) homes_.push_back(homes_of(program));
  }

  void try_header() {
    on_writer([&] { header(); });
  }

  void save(const std::filesystem::path& path) {
    on_writer([&] { file_.emplace(path).append(header()); });
    for (const WholeTensor& whole : wholes_) {
      for (const Field field : fields_of(rank_.plan, whole)) {
        for (const WholeTensor::Part& part : whole.parts) save(whole, part, field);
      }
      meet();
    }
    for (const RankTensor& own : rank_tensors_) {
      pass_on(own.owner, own.elements, own.read, [](std::span<const float>) {});
      meet();
    }
    on_writer([&] {
      file_->overwrite(0, header());
      file_->commit();
    });
  }

 private:
  template <class Work>
  void on_writer(const Work& work) {
    together(rank_.network, [&] {
      if (rank_.number == 0) work();
    });
  }

  /// Meeting after each tensor stops a failed save early, and keeps idle ranks from timing out on a long one.
  void meet() {
    on_writer([&] {
      if (failure_) std::rethrow_exception(failure_);
    });
  }

  /// Its length does not depend on the checksum.
  std::string header() const {
    std::vector<NamedSize> tensors;
    for (const WholeTensor& whole : wholes_) {
      for (const Field field : fields_of(rank_.plan, whole)) {
        tensors.push_back({checkpoint_name(field, whole.name), whole.elements});
      }
    }
    for (const RankTensor& own : rank_tensors_) tensors.push_back({own.name, own.elements});
    Metadata metadata = metadata_of(counters_);
    const int window = rank_.options.loss_scale_window;
    add_loss_scale_metadata({window, window == 0 && counters_.loss_scale == static_cast<float>(rank_.plan.loss_scale)},
                            metadata);
    add_missed_updates(rank_.plan, missed_updates_, metadata);
    add_sparse_metadata(rank_, counters_.updates, metadata);
    metadata[checksum_key] = checksum_.text();
    return tensor_file_header(tensors, metadata);
  }

  void save(const WholeTensor& whole, const WholeTensor::Part& part, Field field) {
    const auto check = [&](std::span<const float> values) {
      if (failure_ || std::ranges::all_of(values, [&](float value) { return is_usable(field, value); })) return;
      failure_ = std::make_exception_ptr(
          CheckFailure(fmt::format("\"{}\" is no longer finite, so no checkpoint was written; {}",
                                   checkpoint_name(field, whole.name), advice_on_divergence)));
    };
    const Program& program = rank_.plan.program_of(part.rank);
    const Home& home = homes_[&program - rank_.plan.programs.data()][part.tensor];
    if (home.partition == nullptr) {
      return pass_on(
          part.rank, program.storage[part.tensor].weight.elements,
          [&](std::int64_t first, std::span<float> values) {
            copy_.read(rank_.memory.weight(part.tensor).from(first), values);
          },
          check);
    }
    const ShardLayout& layout = home.partition->layout;
    for (const Fragment& fragment : layout.fragments(home.extent())) {
      const int owner = layout.owners.group_of(part.rank).member(fragment.owner);
      pass_on(
          owner, fragment.elements,
          [&](std::int64_t first, std::span<float> values) {
            const kernels::Segment shard = shard_segment(rank_, *home.partition, fragment);
            read_field(rank_, copy_, *home.partition, kernels::part_of(shard, first, std::ssize(values)), field,
                       values);
          },
          check);
    }
  }

  /// Takes the owner's elements to the file, a piece at a time. Rank 0 shows each piece to `check`.
  template <class Read, class Check>
  void pass_on(int owner, std::int64_t elements, const Read& read_piece, const Check& check) {
    if (rank_.number != owner && rank_.number != 0) return;
    copy_.for_pieces(elements, [&](std::int64_t first, std::span<float> values) {
      const std::span bytes = std::as_writable_bytes(values);
      if (rank_.number == owner) read_piece(first, values);
      if (owner != 0) {
        rank_.number == 0 ? rank_.network.receive(host_channel, owner, bytes)
                          : rank_.network.send(host_channel, 0, bytes);
        settle(rank_.network, "a piece of the checkpoint");
      }
      if (rank_.number != 0) return;
      check(values);
      append(bytes);
    });
  }

  /// A failure is kept for the next meeting, since the owners go on sending until then.
  void append(std::span<const std::byte> bytes) {
    if (rank_.network.interrupted()) throw MachineError("interrupted while saving");
    if (failure_) return;
    checksum_.add(bytes);
    try {
      file_->append({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
    } catch (const MachineError&) {
      failure_ = std::current_exception();
    }
  }

  Rank& rank_;
  HostCopy copy_;
  std::vector<WholeTensor> wholes_;
  std::vector<std::vector<Home>> homes_;  ///< Of each program.
  kernels::Counters counters_;
  std::vector<RankTensor> rank_tensors_ = sparse_tensors(rank_, counters_.updates);
  // Only rank 0 uses these.
  std::vector<std::int64_t> missed_updates_ = rank_.read_missed_updates();
  Checksum checksum_;
  std::optional<AtomicFile> file_;
  std::exception_ptr failure_;
};

}  // namespace

void require_savable(Rank& rank) { Saver(rank, {}).try_header(); }

void save_checkpoint(Rank& rank, std::int64_t steps, const std::filesystem::path& path) {
  rank.device.finish_all();
  kernels::Counters counters = rank.read_counters();
  counters.steps = steps;
  Saver(rank, counters).save(path);
}

}  // namespace stepcast::executor
