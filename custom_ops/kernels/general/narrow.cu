#include "kernels/device/copies.cuh"
#include "kernels/device/launch.cuh"
#include "kernels/device/mma.cuh"
#include "kernels/epilogue/runs.cuh"
#include "kernels/general/narrow.hpp"

namespace onnxfuse::narrow {
namespace {

// A bit for each tap that falls inside the input.
__device__ __forceinline__ uint32_t inside(const AxisWalk& axis, int position) {
  const auto taps_before = [&](int place) {
    const int distance =
        max(place + axis.pad - position * axis.stride + axis.dilation.value() - 1, 0);
    return 1u << min(axis.dilation.divide(distance), axis.kernel.value());
  };
  return taps_before(axis.input) - taps_before(0);
}

struct Position {
  int sample, y, x;

  __device__ __forceinline__ Position(const Params& p, int pixel) {
    x = p.x.positions.peel(pixel), y = p.y.positions.peel(pixel), sample = pixel;
  }
  // The input pixel of the first tap, as if the image had no borders.
  __device__ __forceinline__ int corner(const Params& p) const {
    return (sample * p.y.input + y * p.y.stride - p.y.pad) * p.x.input + x * p.x.stride - p.x.pad;
  }
  // The Tap::bits that fall outside the image.
  __device__ __forceinline__ uint32_t outside(const Params& p) const {
    return ~(inside(p.y, y) << p.x.kernel.value() | inside(p.x, x));
  }
  // Of the first tap, if the convolution is transposed.
  __device__ __forceinline__ int output_pixel(const Params& p) const {
    const int row = (sample * p.y.positions.value() + y) * p.spread_y.value();
    return (row * p.x.positions.value() + x) * p.spread_x.value();
  }
};

template <class T, int kTilesM> struct ThreadBlock {
  static constexpr int kUnit = 16 / sizeof(T), kWarpRows = 16 * kTilesM, kRows = kWarps * kWarpRows;
  // Whether its common epilogue does.
  static constexpr bool kAddsResidual = sizeof(T) == 2;

  const Params& p;
  char* memory;
  int group, first_column, columns, first_tile;

  __device__ __forceinline__ ThreadBlock(const Params& params, char* shared)
      : p(params), memory(shared), first_tile(blockIdx.x) {
    first_column = p.column_tiles.peel(first_tile) * p.tile_columns;
    columns = min(p.tile_columns, p.columns - first_column);
    group = p.groups.peel(first_tile);
  }

  __device__ __forceinline__ Header& header() const { return *reinterpret_cast<Header*>(memory); }
  __device__ __forceinline__ Tap* taps() const { return reinterpret_cast<Tap*>(&header() + 1); }
  __device__ __forceinline__ float* staging() const {
    return reinterpret_cast<float*>(memory + p.staging_offset) +
           threadIdx.x / 32 * kWarpRows * staging_pitch(p.tile_columns);
  }
  __device__ __forceinline__ int first_pixel(int tile) const {
    return (p.backwards ? p.tiles - 1 - tile : tile) * kRows;
  }
  // Leaves the tap of a transposed convolution in `column`.
  __device__ __forceinline__ int peel_filter(int& column) const {
    return p.group_filters.peel(column) + group * p.group_filters.value();
  }

  __device__ __forceinline__ void write_tables() const {
    int column = first_column + threadIdx.x;
    const float bias = threadIdx.x < kMaxColumns ? bias_of(p.out, peel_filter(column)) : 0;
#pragma unroll 1
    for (int unit = threadIdx.x; unit < 2 * p.steps; unit += kThreads) {
      int y = unit;
      const int part = p.pixel_units.peel(y), x = p.x.kernel.peel(y);
      taps()[unit] = {(y * p.band + x * p.x.dilation.value()) * p.slot_pitch + part * 16,
                      unit < p.units ? 1u << p.x.kernel.value() << y | 1u << x : ~0u};
    }
    if (threadIdx.x < kMaxColumns) header().bias[threadIdx.x] = bias;
    if (threadIdx.x == 0) header().zeros = {};
  }

  // The rows past the last column stay unwritten, since nothing reads their sums.
  __device__ __forceinline__ void copy_weights() const {
    const int spread = p.spread_y.value() * p.spread_x.value();
#pragma unroll 1
    for (int row = threadIdx.x / 8; row < columns; row += kThreads / 8) {
      int tap = first_column + row;
      const int filter = peel_filter(tap);
      const uint4* from =
          static_cast<const uint4*>(p.weights) + (int64_t{filter} * spread + tap) * p.units;
      auto* to = reinterpret_cast<uint4*>(memory + p.weights_offset + row * p.weight_pitch);
      copy_each<4>(threadIdx.x % 8, p.units, 8, [&](int i) { return Copy{to + i, from + i}; });
      if (threadIdx.x % 8 == 0) to[p.units] = {};
    }
  }

  // A thread keeps to one unit of each pixel. The slots outside the tensor are never read.
  __device__ __forceinline__ void copy_input(int tile) const {
    const int pixel = first_pixel(tile), corner = Position(p, pixel).corner(p);
    const int bands = p.bands_apart ? p.y.kernel.value() : 1;
    const int length = Position(p, min(pixel + kRows, p.pixels) - 1).corner(p) - corner + 1 +
                       (p.x.kernel.value() - 1) * p.x.dilation.value() +
                       (p.y.kernel.value() - bands) * p.band;
    int own = threadIdx.x;
    const int part = p.pixel_units.peel(own), step = p.pixel_units.divide(kThreads);
    const T* input =
        static_cast<const T*>(p.input) + (group * p.pixel_units.value() + part) * kUnit;
#pragma unroll 1
    for (int band = 0; band < bands && own < step; ++band) {
      const int start = corner + band * p.x.input * p.y.dilation.value();
      const int end = min(length, p.input_pixels - start);
      char* const to = memory + p.slots_offset + band * p.band * p.slot_pitch + part * 16;
      copy_each<4>(max(-start, 0) + own, end, step, [&](int slot) {
        return Copy{to + slot * p.slot_pitch, input + int64_t{start + slot} * p.input_pitch};
      });
    }
    commit_copies();
  }

  // Lane l addresses row l % 16 of each block of 16 rows.
  struct Rows {
    int offset[kTilesM];
    uint32_t outside[kTilesM];
  };

  // Also stages each row's output pixel.
  __device__ __forceinline__ Rows find_rows(int tile) const {
    const int lane = threadIdx.x % 32, first = first_pixel(tile);
    const int corner = Position(p, first).corner(p);
    Rows rows;
#pragma unroll
    for (int m = 0; m < kTilesM; m += 2) {
      const int row = m * 16 + lane % kWarpRows, pixel = first + threadIdx.x / 32 * kWarpRows + row;
      const Position position(p, min(pixel, p.pixels - 1));
      if (lane < kWarpRows)
        staging()[row * staging_pitch(p.tile_columns) + p.tile_columns] =
            __int_as_float(pixel < p.pixels ? position.output_pixel(p) : -1);
      const int offset = p.slots_offset + (position.corner(p) - corner) * p.slot_pitch;
      const uint32_t outside = position.outside(p);
#pragma unroll
      for (int i = m; i < min(m + 2, kTilesM); ++i) {
        rows.offset[i] = __shfl_sync(~0u, offset, i % 2 * 16 + lane % 16);
        rows.outside[i] = __shfl_sync(~0u, outside, i % 2 * 16 + lane % 16);
      }
    }
    return rows;
  }

  // Stages the warp's sums.
  template <int kTilesN> __device__ __forceinline__ void multiply(const Rows& rows) const {
    const int lane = threadIdx.x % 32;
    float sums[kTilesM][4 * kTilesN];
#pragma unroll
    for (int i = 0; i < 4 * kTilesN; ++i) {
#pragma unroll
      for (auto& block : sums) block[i] = header().bias[i / 4 * 8 + lane % 4 * 2 + i % 2];
    }
    const char* weights = memory + p.weights_offset + lane % 8 * p.weight_pitch + lane / 8 % 2 * 16;
#pragma unroll 2
    for (int step = 0; step < p.steps; ++step) {
      const Tap tap = taps()[2 * step + lane / 16];
      uint32_t a[kTilesM][4], b[2];
#pragma unroll
      for (int m = 0; m < kTilesM; ++m)
        load_operands<T>(memory + (tap.bits & rows.outside[m] ? 0 : rows.offset[m] + tap.offset),
                         a[m]);
#pragma unroll
      for (int n = 0; n < kTilesN; ++n) {
        load_operands<T>(weights + n * 8 * p.weight_pitch + step * 32, b);
#pragma unroll
        for (int m = 0; m < kTilesM; ++m) mma<T>(sums[m] + 4 * n, a[m], b[0], b[1]);
      }
    }
    const int pitch = staging_pitch(p.tile_columns);
    float* const to = staging() + lane / 4 * pitch + lane % 4 * 2;
#pragma unroll
    for (int m = 0; m < kTilesM; ++m) {
#pragma unroll
      for (int i = 0; i < 2 * kTilesN; ++i)
        *reinterpret_cast<float2*>(to + (m * 16 + i % 2 * 8) * pitch + i / 2 * 8) = {
            sums[m][2 * i], sums[m][2 * i + 1]};
    }
  }

  // A lane keeps to one run of filters, and takes kAtOnce rows of it at a time.
  template <int kRun, int kAtOnce, bool kCommon, Repertoire kKnows = knows::kAll>
  __device__ __forceinline__ void store() const {
    const int lane = threadIdx.x % 32, shift = 32 - __clz(columns / kRun - 1);
    const int column = (lane & ((1 << shift) - 1)) * kRun, pitch = staging_pitch(p.tile_columns);
    if (column >= columns) return;
    int tap_y = first_column + column;
    const int filter = peel_filter(tap_y), tap_x = p.spread_x.peel(tap_y);
    const int tap_pixel = tap_y * p.out.extents[2].value() + tap_x;
#pragma unroll 1
    for (int row = lane >> shift; row < kWarpRows / kAtOnce; row += 32 >> shift) {
      float values[kAtOnce * kRun];
      int pixels[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float* from = staging() + (row + i * kWarpRows / kAtOnce) * pitch;
        pixels[i] = __float_as_int(from[p.tile_columns]);
        const auto sums = Vector<float, kRun>::load(from + column);
#pragma unroll
        for (int j = 0; j < kRun; ++j) values[i * kRun + j] = sums[j];
      }
      if constexpr (kCommon && kAddsResidual) {
        Runs<T, kAtOnce, kKnows> runs{.filter = filter};
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          runs.pixels[i] = pixels[i] < 0 ? -1 : pixels[i] + tap_pixel;
        runs.load_residuals(p.out);
        runs.store(p.out, [&](int run, int i) { return values[run * kRun + i]; });
      } else {
        store_runs<T, kRun, kCommon>(p.out, values, filter, [&](auto visit) {
#pragma unroll
          for (int i = 0; i < kAtOnce; ++i)
            if (pixels[i] >= 0) visit(i, pixels[i] + tap_pixel);
        });
      }
    }
  }
};

template <class T, int kTilesM, Repertoire kKnows>
__global__ __launch_bounds__(kThreads, blocks_per_sm(ThreadBlock<T, kTilesM>::kRows)) void conv(
    const __grid_constant__ Params p) {
  if constexpr (!kMultiplies<T> || !kHasVersion<kKnows>) return absent();
  extern __shared__ __align__(1024) char memory[];
  constexpr int kUnit = ThreadBlock<T, kTilesM>::kUnit;
  release_next_kernel();
  const ThreadBlock<T, kTilesM> block(p, memory);
  if (!p.constant_weights) wait_for_inputs();
  block.copy_weights();
  block.write_tables();
  wait_for_inputs();
  block.copy_input(block.first_tile);
#pragma unroll 1
  for (int tile = block.first_tile; tile < p.tiles; tile += p.tile_step) {
    const auto rows = block.find_rows(tile);
    await_copies<0>();
    __syncthreads();
    if (block.columns <= 8)
      block.template multiply<1>(rows);
    else if (block.columns <= 16)
      block.template multiply<2>(rows);
    else if (block.columns <= 24)
      block.template multiply<3>(rows);
    else
      block.template multiply<4>(rows);
    __syncthreads();
    if (tile + p.tile_step < p.tiles) block.copy_input(tile + p.tile_step);
    if (kKnows & knows::kRare && !p.aligned_output)
      block.template store<1, 4, false>();
    else
      choose_epilogue<ThreadBlock<T, kTilesM>::kAddsResidual, kKnows>(
          p.out, [&] { block.template store<kUnit, 2, true, kKnows>(); },
          [&] { block.template store<kUnit, 1, false>(); });
    __syncwarp();
  }
}

template <class T, int kTilesM> auto version_for(Repertoire needed) -> void (*)(Params) {
  return leanest<std::is_same_v<T, __half>, knows::kResidual>(
      needed, [](auto known) { return conv<T, kTilesM, decltype(known)::value>; });
}

template <class T, int... kTilesM> void add_tiles(KernelTable& table) {
  (add_variant(table, {kDataTypeOf<T>, ThreadBlock<T, kTilesM>::kRows, version_for<T, kTilesM>}),
   ...);
}

}  // namespace

void add_kernels(KernelTable& table) {
  add_tiles<__half, 1, 2, 4>(table);
  add_tiles<__nv_bfloat16, 1, 2, 4>(table);
  add_tiles<float, 1, 2, 4>(table);
}

}  // namespace onnxfuse::narrow
