// The general implicit-GEMM convolution, on mma.sync or, for true float32, on the FMA units.
//
// Threads gather the operands themselves, so it takes any geometry, channel count and alignment,
// and transposed convolutions.
#pragma once

#include "kernels/device/launch.cuh"
#include "kernels/gemm/sm80/tile.cuh"

namespace onnxfuse::sm80 {

inline constexpr int kStages = stages_on(kTuring);

// A thread's copies of kUnit bytes of a few of a stage's kRows rows. What cp.async cannot move
// waits in registers for land(). `target(row)` is in shared memory, and `source(row)` is null for
// zeros.
template <int kUnit, int kRows, int kThreads> struct Column {
  using Unit =
      std::conditional_t<kUnit == 16, uint4, std::conditional_t<kUnit == 4, uint32_t, uint16_t>>;
  static constexpr bool kHeld = kTuring || kUnit == 2;
  static constexpr int kRowsAtOnce = kThreads * kUnit / kRowBytes, kCount = kRows / kRowsAtOnce;
  static_assert(kRows % kRowsAtOnce == 0);
  Unit held[kCount];

  static __device__ __forceinline__ int row(int i) {
    return threadIdx.x / (kRowBytes / kUnit) + i * kRowsAtOnce;
  }

  template <class Source, class Target>
  __device__ __forceinline__ void start(Source source, Target target) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const void* from = source(row(i));
      if constexpr (kUnit == 16 && kHeld)
        held[i] = load_or_zeros(from, from);
      else if constexpr (kHeld)
        held[i] = from ? *static_cast<const Unit*>(from) : 0;
      else if constexpr (kUnit == 16)
        copy_or_clear(target(row(i)), from, from);
      else
        copy_or_clear_word(target(row(i)), from, from);
    }
  }

  template <class Target> __device__ __forceinline__ void land(Target target) const {
#pragma unroll
    for (int i = 0; i < kCount && kHeld; ++i) *reinterpret_cast<Unit*>(target(row(i))) = held[i];
  }
};

template <class T, int kTilesM, int kColumns, int kWarpsM, int kWarpsN, bool kExact> struct Tile {
  using Sums = Accumulator<T, kTilesM, kColumns>;
  static constexpr int kThreads = 32 * kWarpsM * kWarpsN;
  static constexpr int kHeight = 16 * kTilesM * kWarpsM, kWidth = kColumns * kWarpsN;
  static constexpr int kStageBytes = (kHeight + kWidth) * kRowBytes;

  const Params& p;
  char* memory;
  int phase[3], group, first_filter, end_filter;

  // Per row: the depth, height and width of its first tap, and its sample's first pixel.
  __device__ __forceinline__ int4* origins() const { return reinterpret_cast<int4*>(memory); }
  __device__ __forceinline__ int* pixels() const {
    return reinterpret_cast<int*>(origins() + kHeight);
  }
  __device__ __forceinline__ char* stage_of(int step) const {
    return memory + kHeight * kTableRowBytes + unsigned(step) % kStages * kStageBytes;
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

  // The copies of one step, of kUnit bytes each.
  template <int kUnit> struct Loads {
    Column<kUnit, kHeight, kThreads> inputs;
    Column<kUnit, kWidth, kThreads> weights;
  };

  __device__ __forceinline__ auto input_targets(int step, int byte) const {
    return [=, stage = stage_of(step)](int row) { return stage + tile_offset(row, byte); };
  }
  __device__ __forceinline__ auto weight_targets(int step, int byte) const {
    return [=, stage = stage_of(step)](int row) {
      return stage +
             tile_offset(kHeight + row / kColumns * kColumns + Sums::column_of(row % kColumns),
                         byte);
    };
  }

  template <int kUnit> __device__ __forceinline__ void load(int step, Loads<kUnit>& loads) const {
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
    loads.inputs.start(
        [&](int row) {
          const int4 origin = origins()[row];
          const unsigned d = origin.x + shift[0], h = origin.y + shift[1], w = origin.z + shift[2];
          const bool inside =
              exists && d < p.axes[0].input && h < p.axes[1].input && w < p.axes[2].input;
          const unsigned pixel = origin.w + (d * p.axes[1].input + h) * p.axes[2].input + w;
          return inside ? inputs + uint64_t(pixel) * p.channels : nullptr;
        },
        input_targets(step, byte));
    const T* weights = static_cast<const T*>(p.weights) + tap * p.group_channels.value() + channel;
    loads.weights.start(
        [&](int row) {
          const int filter = first_filter + row;
          return exists && filter < end_filter ? weights + filter * p.filter_elements : nullptr;
        },
        weight_targets(step, byte));
  }

  // Adds up the whole sum. The warp's part of the tile starts at `row` and `column`.
  template <int kUnit>
  __device__ __forceinline__ void multiply(int row, int column, Sums& accumulator) const {
    const int steps = ceil_div(p.length, int(kRowBytes / sizeof(T))),
              byte = threadIdx.x * kUnit % kRowBytes;
#pragma unroll 1
    for (int step = 1 - kStages; step < steps; ++step) {
      if (step >= 0) {
        await_copies<kStages - 2>();
        __syncthreads();
      }
      const int next = step + kStages - 1;
      Loads<kUnit> loads;
      if (next < steps) load(next, loads);
      commit_copies();
      if (step >= 0) multiply_stage<kExact>(stage_of(step), row, kHeight + column, accumulator);
      if (next < steps) {
        loads.inputs.land(input_targets(next, byte));
        loads.weights.land(weight_targets(next, byte));
      }
    }
  }

  // An output that is not aligned goes through shared memory, so that a warp writes along a row.
  __device__ __forceinline__ void store(int row, int column, Sums& accumulator) const {
    constexpr int kRows = 16 * kTilesM;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 2 * kTilesM; ++i) accumulator.pixels[i] = pixels()[row + i * 8 + lane / 4];
    auto* const staging = reinterpret_cast<T(*)[kColumns]>(stage_of(0)) + threadIdx.x / 32 * kRows;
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
  if constexpr (!kExact && !kMultiplies<T>) return absent();
  extern __shared__ __align__(1024) char memory[];
  release_next_kernel();
  const Tile<T, kTilesM, kColumns, kWarpsM, kWarpsN, kExact> tile(p, memory);
  const int warp = threadIdx.x / 32, row = warp / kWarpsN * 16 * kTilesM,
            column = warp % kWarpsN * kColumns;
  __syncthreads();
  wait_for_inputs();
  Accumulator<T, kTilesM, kColumns> accumulator;
  accumulator.start(tile.first_filter + column, tile.end_filter, p.out.bias, p.aligned_output);

  if constexpr (kVectors)
    tile.template multiply<16>(row, column, accumulator);
  else if (sizeof(T) == 4 || p.paired_loads)
    tile.template multiply<4>(row, column, accumulator);
  else
    tile.template multiply<sizeof(T)>(row, column, accumulator);
  tile.store(row, column, accumulator);
}

template <class T, int kTilesM, int kColumns, int kWarpsM, int kWarpsN, bool kVectors, bool kExact>
void add_tile(KernelTable& table) {
  using Shape = Tile<T, kTilesM, kColumns, kWarpsM, kWarpsN, kExact>;
  add_variant(table, {kDataTypeOf<T>, Shape::kHeight, Shape::kWidth, Shape::kThreads, kVectors,
                      kExact, conv<T, kTilesM, kColumns, kWarpsM, kWarpsN, kVectors, kExact>});
}

template <class T, bool kExact = false> void add_tiles(KernelTable& table) {
  add_tile<T, 2, 64, 4, 2, true, kExact>(table);
  add_tile<T, 2, 32, 2, 2, true, kExact>(table);
  add_tile<T, 2, 32, 4, 1, true, kExact>(table);
  add_tile<T, 1, 32, 4, 2, false, kExact>(table);
}

}  // namespace onnxfuse::sm80
