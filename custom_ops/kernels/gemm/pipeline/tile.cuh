// A tile's shape, its layout in shared memory, and its place in the problem.
#pragma once

#include "kernels/device/mma.cuh"
#include "kernels/epilogue/quantized.cuh"
#include "kernels/gemm/pipeline/params.hpp"

namespace onnxfuse::sm80_gemm {

// A team is the warps that make one tile. A block's teams, along y, share the tile's sum.
template <class T, int kHeight, int kWidth, int kBytes, int kWarpHeight, int kWarpWidth>
struct Shape {
  using Element = T;
  static constexpr int kRows = kHeight, kColumns = kWidth, kRowBytes = kBytes;
  static constexpr int kWarpRows = kWarpHeight, kWarpColumns = kWarpWidth;
  static constexpr int kTilesM = kWarpRows / 16, kWarpsN = kColumns / kWarpColumns;
  static constexpr int kWarps = kRows / kWarpRows * kWarpsN, kThreads = 32 * kWarps;
  static constexpr int kUnits = kRowBytes / kUnitBytes, kProducts = kRowBytes / 32;
  static constexpr int kSums = kWarpRows * kWarpColumns / 32;  // of a thread
  template <bool kShuffles = false> using Sums = Accumulator<T, kTilesM, kWarpColumns, kShuffles>;

  // Spreads eight rows of one unit over all the banks.
  static __device__ __forceinline__ uint32_t swizzled(uint32_t offset) {
    return offset ^ (offset >> 3 & (kRowBytes - kUnitBytes));
  }

  // A warp fills a run of rows, 512 bytes at a time. This is where a lane's copy number i goes.
  template <int kFilled> static __device__ __forceinline__ uint32_t target(int i) {
    static_assert(kFilled % (8 * kWarps) == 0);
    const uint32_t first = warp() * (kFilled / kWarps * kRowBytes) + lane() * kUnitBytes;
    return (swizzled(first) ^ (swizzled(i * 512) - i * 512)) + i * 512;
  }

  static __device__ __forceinline__ unsigned lane() { return threadIdx.x % 32; }
  static __device__ __forceinline__ unsigned warp() { return kWarps > 1 ? threadIdx.x / 32 : 0; }
  static __device__ __forceinline__ int unit() { return threadIdx.x % kUnits; }
  static __device__ __forceinline__ int warp_row() { return warp() / kWarpsN * kWarpRows; }
  static __device__ __forceinline__ int warp_column() { return warp() % kWarpsN * kWarpColumns; }

  // Where in a source's sum this thread's copies start.
  static __device__ __forceinline__ int first_unit(const Source& source) {
    return threadIdx.y * source.steps * kUnits + unit();
  }

  // The rows that this lane gives to ldmatrix.
  static __device__ __forceinline__ uint32_t input_row() {
    return (warp_row() + lane() % 16) * kRowBytes + lane() / 16 * kUnitBytes;
  }
  static __device__ __forceinline__ uint32_t weight_row() {
    return (warp_column() + lane() / 16 * 8 + lane() % 8) * kRowBytes + lane() / 8 % 2 * kUnitBytes;
  }

  // Teams take equally many steps, so that one barrier serves them all.
  static __device__ __forceinline__ void synchronize() {
    if (kWarps == 1)
      __syncwarp();
    else
      __syncthreads();
  }
};

__device__ __forceinline__ char* shared_at(uint32_t offset) {
  extern __shared__ __align__(1024) char memory[];
  return memory + offset;
}

__device__ __forceinline__ uint32_t next_slot(uint32_t slot, int slot_bytes, int ring_bytes) {
  return slot + slot_bytes == ring_bytes ? 0 : slot + slot_bytes;
}

struct Place {
  int first_row, end_row;  // the latter is the run's
  int run, tile;           // within the run
  int group, first_filter, end_filter, phase[3] = {};

  __device__ __forceinline__ Place(const Params& p, int index, int rows, int columns,
                                   bool transposed) {
    first_filter = p.tiles_per_group.peel(index) * columns;
    group = p.groups.peel(index);
    first_filter += group * p.group_filters, end_filter = (group + 1) * p.group_filters;
    if (transposed) {
#pragma unroll
      for (int i = 0; i < 3; ++i) phase[i] = p.sources[0].axes[i].phases.peel(index);
    }
    run = p.tile_origin + index * p.tile_step, tile = p.run_tiles.peel(run);
    first_row = run * p.run_rows + tile * rows, end_row = (run + 1) * p.run_rows;
  }

  // Among the tiles of the run, in all phases.
  __device__ __forceinline__ int part(const Params& p) const {
    int number = tile;
#pragma unroll
    for (int i = 0; i < 3; ++i) number = number * p.sources[0].axes[i].phases.value() + phase[i];
    return number;
  }

  // Of the phase's sum without the taps past the window, in units.
  __device__ __forceinline__ int length(const Source& source) const {
    int units = source.units.value();
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const AxisWalk& axis = source.axes[i];
      units *= axis.phases.divide(axis.kernel - phase[i] + axis.phases.value() - 1);
    }
    return units;
  }

  // The output pixel of a row that is not the output's own, or -1.
  __device__ __forceinline__ int scattered(const Params& p, int row, bool transposed) const {
    int pixel = 0, pitch = 1;
    bool exists = row < end_row;
#pragma unroll
    for (int i = 2; i >= 0; --i) {
      const AxisWalk& axis = p.sources[0].axes[i];
      const int to = axis.peel(row, phase[i], transposed).y;
      exists &= to < axis.output;
      pixel += to * pitch, pitch *= axis.output;
    }
    return exists ? pixel + row * pitch : -1;
  }
};

// The first of an axis's taps that falls inside the input, and the end of those that do.
__device__ __forceinline__ int2 taps_inside(const Source& source, int i, int from) {
  const AxisWalk& axis = source.axes[i];
  const Divisor& dilation = source.dilations[i];
  const auto taps_before = [&](int distance) {
    return min(dilation.divide(max(distance, 0) + dilation.value() - 1), axis.taps.value());
  };
  if (axis.tap_step < 0) from = axis.input - 1 - from;
  return {taps_before(-from), taps_before(axis.input - from)};
}

__device__ __forceinline__ uint32_t bits_between(int2 ends, int scale = 1) {
  return (1u << ends.y * scale) - (1u << ends.x * scale);
}

}  // namespace onnxfuse::sm80_gemm
