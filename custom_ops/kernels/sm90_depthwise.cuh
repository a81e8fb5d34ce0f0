// Depthwise and small-group convolution on tensor cores, for square 2-D filters in 16-bit types.
//
// Eight channels of one tap form an 8x8 block-diagonal matrix, and two taps make one product.
// TMA brings a tile with its margin, zero-filled at the borders. Each warp owns eight channels of
// the tile, keeps their weights in registers, and uses each input row for all the outputs it feeds.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "kernels/epilogue.cuh"
#include "kernels/launch.cuh"
#include "kernels/mma.cuh"
#include "kernels/sm90_primitives.cuh"

namespace onnxfuse::sm90_depthwise {

// A tile is two strips of 8 columns by kRows rows: side by side, or from two samples.
struct Params {
  CUtensorMap input, output;
  OutputStage out;
  const void* weights;
  int constant_weights, group_channels, batch, pad_top, pad_left;
  int row_bytes;  // of a pixel in shared memory: 16 for each warp
  int stacked;    // the strips are from two samples
  int box_width, box_height;
  Divisor slabs, tiles_x, tiles_y;
  int tiles, tile_step;  // of one slab of channels, and between those of one block
  int stages, stage_bytes, copy_bytes, staging_bytes;
};

struct Origin {
  int x, y, sample;

  __device__ __forceinline__ Origin(const Params& p, int tile, int rows) {
    x = p.tiles_x.peel(tile) * (16 >> p.stacked);
    y = p.tiles_y.peel(tile) * rows;
    sample = tile << p.stacked;
  }
};

// This lane's part of each tap's matrix: input channels 2q and 2q + 1 to filter g, for lane 4g + q.
template <int kTaps>
__device__ __forceinline__ void load_weights(const Params& p, int first_channel,
                                             uint32_t (&to)[kTaps]) {
  const int filter = threadIdx.x % 32 / 4, channel = threadIdx.x % 4 * 2, group = p.group_channels;
  const bool used = first_channel < p.out.filters && (filter ^ channel) < max(group, 2);
  const auto* from =
      static_cast<const uint16_t*>(p.weights) + (first_channel + filter) * kTaps * group;
  if (group == 1) {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap)
      to[tap] = used ? uint32_t(from[tap]) << filter % 2 * 16 : 0;
  } else {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap)
      to[tap] =
          used ? *reinterpret_cast<const uint32_t*>(from + tap * group + (channel & (group - 1)))
               : 0;
  }
}

// The offset of the top left input of output column `column` (0 to 15) in a stage.
__device__ __forceinline__ int column_offset(const Params& p, int column, int stride) {
  const int strip = p.stacked ? p.box_width * p.box_height : 8 * stride;
  return (column / 8 * strip + column % 8 * stride) * p.row_bytes + threadIdx.x / 32 * 16;
}

// The zeros of the block-diagonal matrix would spread one channel's infinity or NaN to the seven
// beside it. A thread that sees such a sum computes all of its own again, without them.
template <class T, int kSize, int kStride, int kCount>
__device__ __forceinline__ void repair(const Params& p, const char* stage, int filter,
                                       float (&sums)[kCount]) {
  float probe = 0;
#pragma unroll
  for (int i = 0; i < kCount; i += 2) probe = fmaf(sums[i], 0, probe);
  if (probe == 0) return;
  const int group = p.group_channels;
#pragma unroll 1
  for (int i = 0; i < kCount; ++i) {
    const int own = filter + i % 2, first = own % 8 & ~(group - 1);
    const int corner = column_offset(p, threadIdx.x % 32 / 4 + i / 2 % 2 * 8, kStride);
    const T* weights = static_cast<const T*>(p.weights) + own * kSize * kSize * group;
    float sum = p.out.bias_of(own);
#pragma unroll 1
    for (int tap = 0; tap < kSize * kSize; ++tap) {
      const int pixel = (i / 4 * kStride + tap / kSize) * p.box_width + tap % kSize;
      const T* inputs =
          reinterpret_cast<const T*>(stage + swizzled(corner + pixel * p.row_bytes, p.row_bytes));
#pragma unroll 1
      for (int c = 0; c < group; ++c) sum += float(inputs[first + c]) * float(*weights++);
    }
#pragma unroll
    for (int j = 0; j < kCount; ++j) sums[j] = j == i ? sum : sums[j];
  }
}

// Sum 4y + 2s + e is output row y, this lane's column of strip s, and the lane's filter e.
template <class T, int kSize, int kStride, int kRows>
__device__ __forceinline__ void multiply(const Params& p, const char* stage,
                                         const uint32_t (&weights)[kSize * kSize],
                                         float (&sums)[4 * kRows]) {
  const int lane = threadIdx.x % 32, pitch = p.box_width * p.row_bytes;
  const int corner = column_offset(p, lane % 16, kStride) + lane / 16 * p.row_bytes;
#pragma unroll
  for (int y = 0; y < (kRows - 1) * kStride + kSize; ++y) {
#pragma unroll
    for (int s = 0; s < kSize; s += 2) {
      const char* from = stage + swizzled(corner + y * pitch + s * p.row_bytes, p.row_bytes);
      uint32_t two_taps[4], one_tap[2];
      if (s + 1 < kSize)
        load_matrices(from, two_taps);
      else
        load_matrices(from, one_tap);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const int r = y - row * kStride, tap = r * kSize + s;
        if (r < 0 || r >= kSize) continue;
        if (s + 1 < kSize)
          mma<T>(sums + 4 * row, two_taps, weights[tap], weights[tap + 1]);
        else
          mma<T>(sums + 4 * row, one_tap, weights[tap]);
      }
    }
  }
}

template <class T, int kRows>
__device__ __forceinline__ void finish(const Params& p, const Origin& origin, int filter,
                                       float (&sums)[4 * kRows], char* staging) {
  const int lane = threadIdx.x % 32;
  const int width = p.out.extents[2].value(), height = p.out.extents[1].value();
  p.out.finish(
      sums, filter, [](int i) { return i % 2; },
      [&] {
        Vector<T, 2> z[2 * kRows] = {};
        const int top = opaque(origin.y);
#pragma unroll
        for (int i = 0; i < 2 * kRows; ++i) {
          const int strip = i % 2, sample = origin.sample + strip * p.stacked, y = top + i / 2;
          const int x = origin.x + lane / 4 + (p.stacked ? 0 : strip * 8);
          if (sample < p.batch && y < height && x < width)
            z[i] = p.out.load_residual<T, 2>((sample * height + y) * width + x, filter);
        }
        p.out.combine(sums, z);
      });
  const int pixel = lane % 8 + lane / 8 % 2 * (p.stacked ? 8 * kRows : 8);
  const int first = pixel * p.row_bytes + threadIdx.x / 32 * 16,
            pitch = (16 >> p.stacked) * p.row_bytes;
#pragma unroll
  for (int y = 0; y < kRows; ++y)
    cute::SM90_U32x2_STSM_N::copy(
        pack_pair<T>(sums[4 * y], sums[4 * y + 1]), pack_pair<T>(sums[4 * y + 2], sums[4 * y + 3]),
        *reinterpret_cast<cute::uint128_t*>(staging + swizzled(first + y * pitch, p.row_bytes)));
}

template <class T, int kSize, int kStride, int kRows>
__global__ __launch_bounds__(256, kSize == 3 ? 3 : 2) void conv(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  char* const staging = memory + p.stages * p.stage_bytes;
  Barrier* const full = reinterpret_cast<Barrier*>(staging + min(p.stages, 2) * p.staging_bytes);
  int first_tile = blockIdx.x;
  const int slab_channel = p.slabs.peel(first_tile) * p.row_bytes / 2;
  const int first_channel = slab_channel + threadIdx.x / 32 * 8;
  const int filter = first_channel + threadIdx.x % 4 * 2;
  const auto fetch = [&](int tile, int stage) {
    if (tile >= p.tiles) return;
    const Origin origin(p, tile, kRows);
    full[stage].arrive_and_expect_tx(p.copy_bytes);
    cute::SM90_TMA_LOAD_4D::copy(
        &p.input, word_of(full[stage]), kEvictNormal, memory + stage * p.stage_bytes, slab_channel,
        origin.x * kStride - p.pad_left, origin.y * kStride - p.pad_top, origin.sample);
  };

  release_next_kernel();
  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(&p.input), cute::prefetch_tma_descriptor(&p.output);
    for (int stage = 0; stage < p.stages; ++stage) full[stage].init(1);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  if (!p.constant_weights) wait_for_inputs();
  uint32_t weights[kSize * kSize];
  load_weights(p, first_channel, weights);
  const float bias[2] = {p.out.bias_of(filter), p.out.bias_of(filter + 1)};
  wait_for_inputs();
  if (threadIdx.x == 0)
    for (int stage = 0; stage < p.stages; ++stage) fetch(first_tile + stage * p.tile_step, stage);

  RingPosition ring;
#pragma unroll 1
  for (int tile = first_tile, side = 0; tile < p.tiles; tile += p.tile_step, side ^= 1) {
    const Origin origin(p, tile, kRows);
    char* const results = staging + side * p.staging_bytes;
    full[ring.stage].wait(ring.phase);
    if (first_channel < p.out.filters) {
      const char* stage = memory + ring.stage * p.stage_bytes;
      float sums[4 * kRows];
#pragma unroll
      for (int i = 0; i < 4 * kRows; ++i) sums[i] = bias[i % 2];
      multiply<T, kSize, kStride, kRows>(p, stage, weights, sums);
      repair<T, kSize, kStride>(p, stage, filter, sums);
      __syncwarp();
      finish<T, kRows>(p, origin, filter, sums, results);
      cute::tma_store_fence();
    }
    // Past the barrier this stage is free, and so is the other side of the staging buffer.
    if (threadIdx.x == 0) cute::tma_store_wait<0>();
    __syncthreads();
    if (threadIdx.x == 0) {
      cute::SM90_TMA_STORE_4D::copy(&p.output, results, slab_channel, origin.x, origin.y,
                                    origin.sample);
      cute::tma_store_arrive();
      fetch(tile + p.stages * p.tile_step, ring.stage);
    }
    ring.advance(p.stages);
  }
  if (threadIdx.x == 0) cute::tma_store_wait<0>();
}

}  // namespace onnxfuse::sm90_depthwise
