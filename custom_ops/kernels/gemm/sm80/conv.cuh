// Implicit-GEMM convolution for Ampere and later, on CuTe's sm_80 atoms: cp.async -> mma.sync.
//
// Threads gather the operands themselves, so it takes any geometry, channel count and alignment,
// and transposed convolutions.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "kernels/device/launch.cuh"
#include "kernels/gemm/sm80/tile.cuh"

namespace onnxfuse::sm80 {

template <class T, int kTilesM, int kColumns, int kWarpsM, int kWarpsN, bool kExact> struct Tile {
  using Sums = Accumulator<T, kTilesM, kColumns>;
  static constexpr int kThreads = 32 * kWarpsM * kWarpsN;
  static constexpr int kHeight = 16 * kTilesM * kWarpsM, kWidth = kColumns * kWarpsN;
  static constexpr int kStageBytes = (kHeight + kWidth) * kRowBytes;
  static constexpr int kSharedBytes =
      kStages * kStageBytes + kHeight * (sizeof(int4) + sizeof(int));

  const Params& p;
  char* memory;
  int phase[3], group, first_filter, end_filter;

  // Per row: the depth, height and width of its first tap, and its sample's first pixel.
  __device__ __forceinline__ int4* origins() const {
    return reinterpret_cast<int4*>(memory + kStages * kStageBytes);
  }
  __device__ __forceinline__ int* pixels() const {
    return reinterpret_cast<int*>(origins() + kHeight);
  }

  __device__ __forceinline__ Tile(const Params& params, char* shared) : p(params), memory(shared) {
    int index = blockIdx.x;
    first_filter = p.tiles_per_group.peel(index) * kWidth;
    group = p.groups.peel(index);
    first_filter += group * p.group_filters, end_filter = (group + 1) * p.group_filters;
#pragma unroll
    for (int i = 0; i < 3; ++i) phase[i] = p.axes[i].phases.peel(index);
    for (int row = threadIdx.x; row < kHeight; row += kThreads) {
      int sample = index * kHeight + row, from[3], to[3];
      bool exists = true;
#pragma unroll
      for (int i = 2; i >= 0; --i) {
        const int2 ends = p.axes[i].peel(sample, phase[i], p.transposed);
        from[i] = ends.x, to[i] = ends.y;
        exists &= to[i] < p.axes[i].output;
      }
      exists &= sample < p.batch;
      const int first_pixel = sample * p.axes[0].input * p.axes[1].input * p.axes[2].input;
      origins()[row] = {exists ? from[0] : -(1 << 30), from[1], from[2], exists ? first_pixel : 0};
      pixels()[row] = exists ? ((sample * p.axes[0].output + to[0]) * p.axes[1].output + to[1]) *
                                       p.axes[2].output +
                                   to[2]
                             : -1;
    }
  }

  // Fills `rows` rows of one column of a stage; `source(row)` is null for zeros.
  template <int kUnit, int kRows, class Source, class Target>
  __device__ __forceinline__ void copy_column(Source source, Target target) const {
    constexpr int kRowsAtOnce = kThreads * kUnit / kRowBytes;
    constexpr int kCount = ceil_div(kRows, kRowsAtOnce), kAtOnce = kCount < 16 ? kCount : 16;
    const int first = threadIdx.x / (kRowBytes / kUnit);
    if (kRows < kRowsAtOnce && first >= kRows) return;
#pragma unroll 1
    for (int base = first; base < kRows; base += kAtOnce * kRowsAtOnce) {
      T values[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const T* from = source(base + i * kRowsAtOnce);
        if constexpr (kUnit == 2)
          values[i] = from ? *from : T(0.f);
        else
          copy_async<kUnit>(target(base + i * kRowsAtOnce), from);
      }
      if constexpr (kUnit == 2) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          *reinterpret_cast<T*>(target(base + i * kRowsAtOnce)) = values[i];
      }
    }
  }

  template <int kUnit> __device__ __forceinline__ void copy_async(char* to, const T* from) const {
    using Unit = std::conditional_t<kUnit == 16, uint4, uint32_t>;
    using Atom = std::conditional_t<kUnit == 16, cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<Unit>,
                                    cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<Unit>>;
    Atom::copy(*static_cast<const Unit*>(from ? from : p.weights), *reinterpret_cast<Unit*>(to),
               from);
  }

  // Each load moves kUnit bytes.
  template <int kUnit> __device__ __forceinline__ void load(int step) const {
    char* stage = memory + step % kStages * kStageBytes;
    const int byte = threadIdx.x * kUnit % kRowBytes;
    int rest = step * int(kRowBytes / sizeof(T)) + byte / int(sizeof(T));
    bool exists = rest < p.length;
    const int channel = p.group_channels.peel(rest);
    int shift[3], tap = 0, taps_inside = 1;
#pragma unroll
    for (int i = 2; i >= 0; --i) {
      const AxisWalk& axis = p.axes[i];
      const int index = axis.taps.peel(rest), position = phase[i] + index * axis.phases.value();
      exists &= position < axis.kernel;
      shift[i] = index * axis.tap_step;
      tap += position * taps_inside, taps_inside *= axis.kernel;
    }
    const T* inputs = static_cast<const T*>(p.input) + group * p.group_channels.value() + channel;
    copy_column<kUnit, kHeight>(
        [&](int row) {
          const int4 origin = origins()[row];
          const unsigned d = origin.x + shift[0], h = origin.y + shift[1], w = origin.z + shift[2];
          const bool inside =
              exists && d < p.axes[0].input && h < p.axes[1].input && w < p.axes[2].input;
          const unsigned pixel = origin.w + (d * p.axes[1].input + h) * p.axes[2].input + w;
          return inside ? inputs + uint64_t(pixel) * p.channels : nullptr;
        },
        [&](int row) { return stage + tile_offset(row, byte); });
    const T* weights = static_cast<const T*>(p.weights) + tap * p.group_channels.value() + channel;
    copy_column<kUnit, kWidth>(
        [&](int row) {
          const int filter = first_filter + row;
          return exists && filter < end_filter ? weights + filter * p.filter_elements : nullptr;
        },
        [&](int row) {
          return stage +
                 tile_offset(kHeight + row / kColumns * kColumns + Sums::column_of(row % kColumns),
                             byte);
        });
  }

  __device__ __forceinline__ void multiply(int step, int row, int column, Sums& accumulator) const {
    multiply_stage<kExact>(memory + step % kStages * kStageBytes, row, kHeight + column,
                           accumulator);
  }

  // An output that is not aligned goes through shared memory, so that a warp writes along a row.
  __device__ __forceinline__ void store(int row, int column, Sums& accumulator) const {
    constexpr int kRows = 16 * kTilesM;
    static_assert(kHeight * kWidth * sizeof(T) <= kStages * kStageBytes);
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 2 * kTilesM; ++i) accumulator.pixels[i] = pixels()[row + i * 8 + lane / 4];
    auto* const staging = reinterpret_cast<T(*)[kColumns]>(memory) + threadIdx.x / 32 * kRows;
    if (!p.aligned_output) __syncthreads();
    accumulator.template store<16>(p.out, nullptr, p.aligned_output ? nullptr : staging);
    if (p.aligned_output) return;
    __syncwarp();
    // With few filters, the lanes share several rows.
    const int count = min(kColumns, end_filter - first_filter - column);
    const int shift = min(32 - __clz(count - 1), 5);
#pragma unroll 1
    for (int i = lane & ((1 << shift) - 1); i < count; i += 32) {
#pragma unroll 4
      for (int r = lane >> shift; r < kRows; r += 32 >> shift)
        if (const int pixel = pixels()[row + r]; pixel >= 0)
          *output_at<T>(p.out, pixel, first_filter + column + i) = staging[r][i];
    }
  }
};

template <class T, int kTilesM, int kColumns, int kWarpsM, int kWarpsN, bool kVectors, bool kExact>
__global__ __launch_bounds__(32 * kWarpsM * kWarpsN,
                             kVectors ? 2 : 3) void conv(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  release_next_kernel();
  const Tile<T, kTilesM, kColumns, kWarpsM, kWarpsN, kExact> tile(p, memory);
  const int warp = threadIdx.x / 32, row = warp / kWarpsN * 16 * kTilesM,
            column = warp % kWarpsN * kColumns;
  __syncthreads();
  wait_for_inputs();
  Accumulator<T, kTilesM, kColumns> accumulator;
  accumulator.start(tile.first_filter + column, tile.end_filter, p.out.bias, p.aligned_output);

  const int steps = ceil_div(p.length, int(kRowBytes / sizeof(T)));
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    if (step >= 0) {
      __pipeline_wait_prior(kStages - 2);
      __syncthreads();
    }
    if (const int next = step + kStages - 1; next < steps) {
      if constexpr (kVectors)
        tile.template load<16>(next);
      else if (sizeof(T) == 4 || p.paired_loads)
        tile.template load<4>(next);
      else
        tile.template load<sizeof(T)>(next);
    }
    __pipeline_commit();
    if (step >= 0) tile.multiply(step, row, column, accumulator);
  }
  tile.store(row, column, accumulator);
}

template <class T, int kTilesM, int kColumns, int kWarpsM, int kWarpsN, bool kVectors, bool kExact>
void add_tile(KernelTable& table) {
  using Shape = Tile<T, kTilesM, kColumns, kWarpsM, kWarpsN, kExact>;
  add_variant(table,
              {kDataTypeOf<T>, Shape::kHeight, Shape::kWidth, Shape::kThreads, Shape::kSharedBytes,
               kVectors, kExact, conv<T, kTilesM, kColumns, kWarpsM, kWarpsN, kVectors, kExact>});
}

template <class T, bool kExact = false> void add_tiles(KernelTable& table) {
  add_tile<T, 2, 64, 4, 2, true, kExact>(table);
  add_tile<T, 2, 32, 2, 2, true, kExact>(table);
  add_tile<T, 2, 32, 4, 1, true, kExact>(table);
  add_tile<T, 1, 32, 4, 2, false, kExact>(table);
}

}  // namespace onnxfuse::sm80
