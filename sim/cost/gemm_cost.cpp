#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <span>

#include "sim/cost/kernel_cost.hpp"

namespace stepcast {
namespace {

struct Tile {
  double rows = 0;
  double columns = 0;
};

// cuBLAS has each of these both ways round. The first `older_tiles` exist before Hopper.
constexpr std::array<Tile, 10> tile_shapes{{{256, 128},
                                            {128, 128},
                                            {256, 64},
                                            {128, 64},
                                            {64, 64},
                                            {320, 128},
                                            {192, 192},
                                            {192, 128},
                                            {160, 128},
                                            {96, 128}}};
constexpr std::size_t older_tiles = 5;

/// One way to run a GEMM. Its length counts multiply-adds on the busiest SM.
struct Tiling {
  double tiles = 0;
  double length = std::numeric_limits<double>::infinity();
};

double output_bytes_each(const Gemm& gemm) {
  return static_cast<double>(bytes_of(gemm.output) * (gemm.accumulates ? 2 : 1));
}

Tiling tile_with(const Gemm& gemm, Tile tile, double sms, const ShapeConstants& shape) {
  const double area = tile.rows * tile.columns;
  const double loads = shape.gemm_load_edge * (tile.rows + tile.columns) / 2;
  // Loads and arithmetic overlap, but not perfectly where they take about as long.
  const double step =
      std::max(area, loads) + shape.gemm_load_share * std::min(area, loads) * std::min(1.0, loads / area);
  // Narrower inputs make a step of k shorter, and leave the store as it is.
  const double store =
      area * shape.gemm_store_depth * output_bytes_each(gemm) / static_cast<double>(bytes_of(gemm.input));
  const double outputs = std::ceil(gemm.m / tile.rows) * std::ceil(gemm.n / tile.columns) * gemm.batch;

  // With too few tiles to fill the GPU, the library splits k and sums fp32 partial tiles.
  constexpr double shortest_split = 1024;
  const double splits = std::max(1.0, std::floor(std::min(sms / outputs, gemm.k / shortest_split)));
  const double partial_sums = splits > 1 ? 4 * store : 0;

  const double tiles = outputs * splits;
  const double waves = std::ceil(tiles / sms);
  return {tiles, waves * (step * gemm.k / splits + store + partial_sums)};
}

Tiling best_tiling(const Gemm& gemm, const Gpu& gpu, const ShapeConstants& shape) {
  const std::size_t count = gpu.generation >= GpuGeneration::hopper ? tile_shapes.size() : older_tiles;
  Tiling best;
  for (const Tile& tile : std::span(tile_shapes).first(count)) {
    for (const Tile& turned : {tile, Tile{tile.columns, tile.rows}}) {
      const Tiling tiling = tile_with(gemm, turned, gpu.sm_count, shape);
      if (tiling.length < best.length) best = tiling;
    }
  }
  return best;
}

double bytes_moved(const Gemm& gemm) {
  if (gemm.bytes > 0) return static_cast<double>(gemm.bytes);
  const double m = gemm.m;
  const double n = gemm.n;
  return gemm.batch * ((m + n) * gemm.k * bytes_of(gemm.input) + m * n * output_bytes_each(gemm));
}

/// What the output moves beyond a plain store of activations. It comes in the epilogue, while the tensor cores wait.
double accumulation_bytes(const Gemm& gemm) {
  const auto plain = static_cast<double>(std::max<std::int64_t>(2, bytes_of(gemm.input)));
  return std::max(0.0, output_bytes_each(gemm) - plain) * gemm.m * gemm.n * gemm.batch;
}

/// Libraries have kernels of their own for batches of products with one side as narrow as a head.
bool is_attention_product(const Gemm& gemm) {
  constexpr std::int64_t widest_head = 256;
  return gemm.batch > 1 && std::min(gemm.n, gemm.k) <= widest_head;
}

}  // namespace

KernelPrice KernelCost::price_of(const Gemm& gemm) const {
  if (gemm.m <= 0 || gemm.n <= 0 || gemm.batch <= 0) return {.seconds = shape_.kernel_gap_seconds};
  const Tiling tiling = best_tiling(gemm, gpu_, shape_);
  const double sm_flops = peak_flops(gemm.input, gemm.tf32) * reach_.tensor_efficiency / gpu_.sm_count;
  const double arithmetic = 2 * tiling.length / sm_flops;
  const double memory = bytes_moved(gemm) / copy_bytes_per_second_;
  const double burst = std::max(arithmetic, memory) + shape_.gemm_traffic_share * std::min(arithmetic, memory);
  // The power limit acts on an average over many kernels. Waiting for memory draws less than arithmetic, and the
  // memory-bound kernels around a GEMM grow with its operands, so narrow GEMMs keep the burst clock and wide ones do
  // not.
  const double flops = 2.0 * gemm.m * gemm.n * gemm.k * gemm.batch;
  const double accumulated = accumulation_bytes(gemm);
  const double relief = shape_.gemm_relief_flops_per_byte * (bytes_moved(gemm) - accumulated) / gpu_.fp16_flops;
  const bool fp8 = bytes_of(gemm.input) == 1 && gpu_.fp8_flops > 0;
  // The sustained clocks are the tensor cores'. Plain fp32 draws far less power.
  const bool plain = gemm.input == DType::fp32 && !gemm.tf32;
  const double clock = plain ? 1 : reach_.sustained_clock * (fp8 ? reach_.fp8_clock : 1);
  const double throttled = flops / (sm_flops * gpu_.sm_count * clock) - relief +
                           shape_.gemm_accumulation_share * accumulated / copy_bytes_per_second_;
  const double busy = std::max(burst, throttled);
  const double efficiency =
      is_attention_product(gemm) ? library_.attention : library_.gemm * (fp8 ? library_.fp8_gemm : 1);
  const double seconds = shape_.kernel_gap_seconds + shape_.gemm_ramp_seconds + busy / efficiency;
  const double memory_share = std::min(1.0, memory / seconds);
  const double sm_share = interference_.gemm_sm_share * arithmetic / efficiency / seconds;
  // A GEMM of several waves is one persistent block an SM, and the blocks that find no SM start late.
  const double waves = std::ceil(tiling.tiles / gpu_.sm_count);
  const double restart_waves = waves > 1 ? interference_.gemm_restart_waves : 0;
  return {.seconds = seconds,
          .memory_share = memory_share,
          .sm_share = sm_share,
          .restart_share = sm_share * restart_waves / waves,
          .traffic_weight = std::max(interference_.gemm_traffic_weight, interference_.traffic_weight * memory_share),
          .tiles = tiling.tiles};
}

}  // namespace stepcast
