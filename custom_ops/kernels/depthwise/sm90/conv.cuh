// Depthwise and small-group convolution on tensor cores, for square 2-D filters in 16-bit types.
//
// TMA brings a tile with its margin, zero-filled at the borders, and each warp takes eight
// channels.
#pragma once

#include "kernels/depthwise/sm90/tile.cuh"
#include "kernels/device/launch.cuh"

namespace onnxfuse::sm90_depthwise {

// With 16 channels in a group, a tap is a whole product, and takes two registers.
template <int kWords>
__device__ __forceinline__ void load_wide_weights(const Params& p, int first_channel,
                                                  uint32_t (&to)[kWords]) {
  const int filter = first_channel + threadIdx.x % 32 / 4;
  const auto* from =
      static_cast<const uint32_t*>(p.weights) + filter * kWords * 4 + threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < kWords; ++i) to[i] = filter < p.out.filters ? from[i * 4] : 0;
}

// As multiply(), but the upper half of the warp addresses the group's upper eight channels.
template <class T, int kSize, int kStride, int kRows, class InputAt>
__device__ __forceinline__ void multiply_wide(InputAt input_at,
                                              const uint32_t (&weights)[2 * kSize * kSize],
                                              float (&sums)[4 * kRows]) {
#pragma unroll
  for (int y = 0; y < (kRows - 1) * kStride + kSize; ++y) {
#pragma unroll
    for (int s = 0; s < kSize; ++s) {
      uint32_t inputs[4];
      load_matrices(input_at(y, s), inputs);
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        if (const int r = y - row * kStride, tap = r * kSize + s; r >= 0 && r < kSize)
          mma<T>(sums + 4 * row, inputs, weights[2 * tap], weights[2 * tap + 1]);
    }
  }
}

template <class T, int kRows>
__device__ __forceinline__ void finish_general(const Params& p, const Origin& origin, int filter,
                                               float (&sums)[4 * kRows],
                                               uint32_t (&words)[2 * kRows]) {
  const int lane = threadIdx.x % 32;
  const int width = p.out.extents[2].value(), height = p.out.extents[1].value();
  p.out.finish(
      sums, filter, [](int i) { return i % 2; },
      [&] {
        Vector<T, 2> z[2 * kRows] = {};
        const int top = opaque(origin.y), step = opaque(p.dilation.value());
#pragma unroll
        for (int i = 0; i < 2 * kRows; ++i) {
          const int strip = i % 2, sample = origin.sample + strip * p.stacked;
          const int y = top + i / 2 * step;
          const int x = origin.x + (lane / 4 + (p.stacked ? 0 : strip * 8)) * step;
          if (sample < p.batch && y < height && x < width)
            z[i] = p.out.load_residual<T, 2>((sample * height + y) * width + x, filter);
        }
        p.out.combine(sums, z);
      });
#pragma unroll
  for (int i = 0; i < 2 * kRows; ++i) words[i] = pack_pair<T>(sums[2 * i], sums[2 * i + 1]);
}

template <class T, Form kForm, int kSize, int kStride, int kRows>
__global__ __launch_bounds__(256, warpgroups_per_sm(kSize) /
                                      2) void conv(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  constexpr bool kWide = kForm == Form::kWide, kRelu = kForm == Form::kRectified;
  Barrier* const full = reinterpret_cast<Barrier*>(memory + p.barriers_offset);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int first_tile = blockIdx.x;
  const int slab_channel = p.slabs.peel(first_tile) * p.row_bytes / 2;
  const int first_channel = slab_channel + warp * 8, filter = first_channel + lane % 4 * 2;
  // The input's slab starts with the channels of the first filters, and is as wide as the output's.
  const int slab_input = p.multiplier.divide(slab_channel) & ~7;
  const int chunk = (p.multiplier.divide(first_channel) - slab_input) / 8;
  if (p.run) first_tile *= p.run;
  const int end_tile = p.run ? min(first_tile + p.run, p.tiles) : p.tiles;
  const auto fetch = [&](int tile, int stage) {
    if (tile >= end_tile) return;
    const Origin origin = Origin(p, tile, kRows).dilated(p, kRows);
    full[stage].arrive_and_expect_tx(p.copy_bytes);
    cute::SM90_TMA_LOAD_4D::copy(
        &p.input, word_of(full[stage]), kEvictNormal, memory + stage * p.stage_bytes, slab_input,
        origin.x * kStride - p.pad_left, origin.y * kStride - p.pad_top, origin.sample);
  };

  release_next_kernel();
  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(&p.input), cute::prefetch_tma_descriptor(&p.output);
    full[0].init(1), full[1].init(1);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  if (!p.constant_weights) wait_for_inputs();
  uint32_t weights[kSize * kSize * (kWide ? 2 : 1)];
  if constexpr (kWide)
    load_wide_weights(p, first_channel, weights);
  else
    load_weights(p, first_channel, weights);
  const float bias[2] = {p.out.bias_of(filter), p.out.bias_of(filter + 1)};
  const int corner =
      corner_of(lane % 16, kStride, p.stacked, p.box_pixels) * p.row_bytes +
      (kWide ? (warp & ~1) * 16 + lane / 16 * 16 : chunk * 16 + lane / 16 * p.row_bytes);
  wait_for_inputs();
  if (threadIdx.x == 0)
    for (int stage = 0; stage < p.stages; ++stage) fetch(first_tile + stage * p.tile_step, stage);

  RingPosition ring;
#pragma unroll 1
  for (int tile = first_tile; tile < end_tile; tile += p.tile_step) {
    const Origin origin = Origin(p, tile, kRows).dilated(p, kRows);
    char* const results = memory + p.staging_offset + ring.stage * p.staging_bytes;
    full[ring.stage].wait(ring.phase);
    if (first_channel < p.out.filters) {
      const char* stage = memory + ring.stage * p.stage_bytes;
      const auto input_at = [&](int y, int x) {
        return stage + swizzled(corner + (y * p.box_width + x) * p.row_bytes, p.row_bytes);
      };
      float sums[4 * kRows];
#pragma unroll
      for (int i = 0; i < 4 * kRows; ++i) sums[i] = bias[i % 2];
      if constexpr (kWide) {
        multiply_wide<T, kSize, kStride, kRows>(input_at, weights, sums);
      } else {
        multiply<T, kSize, kStride, kRows, kRelu>(input_at, weights, sums);
        repair<T, kSize, kStride, kRelu>(
            p,
            [&](int pixel) {
              return stage + swizzled(pixel * p.row_bytes + chunk * 16, p.row_bytes);
            },
            filter, sums);
        __syncwarp();
      }
      uint32_t words[2 * kRows];
      float total = 0;
      if (p.out.common.applies() && !p.out.common.adds()) [[likely]]
        total = finish_common<T, kRows>(p, origin, sums, words);
      else
        finish_general<T, kRows>(p, origin, filter, sums, words);
      stage_results<kRows>(results, p.row_bytes, p.stacked, warp, words);
      if (p.sums) write_total(p, origin, filter, total);
    }
    // Past the barrier this stage is free, and so is the other stage's staging buffer.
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

template <class T, Form kForm, int kSize, int kStride, int... kRows>
void add_filter(KernelTable& table) {
  (add_variants(table, {kDataTypeOf<T>, kForm, kSize, kStride, kRows},
                conv<T, kForm, kSize, kStride, kRows>),
   ...);
}

template <class T> void add_filters(KernelTable& table) {
  using enum Form;
  add_filter<T, kPlain, 3, 1, 7, 4, 2>(table);
  add_filter<T, kPlain, 3, 2, 7, 4, 2>(table);
  add_filter<T, kPlain, 5, 1, 7, 2>(table);
  add_filter<T, kPlain, 5, 2, 7, 4, 2>(table);
  add_filter<T, kPlain, 7, 1, 7, 2>(table);
  add_filter<T, kPlain, 7, 2, 7, 2>(table);
  add_filter<T, kWide, 3, 1, 7, 2>(table);
  add_filter<T, kWide, 3, 2, 4>(table);
  add_filter<T, kRectified, 3, 1, 7, 2>(table);
}

}  // namespace onnxfuse::sm90_depthwise
