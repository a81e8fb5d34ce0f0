// Depthwise and small-group convolution on tensor cores, for square 2-D filters in 16-bit types.
//
// Eight channels of one tap form an 8x8 block-diagonal matrix, and two taps make one product.
// With 16 channels in a group, one tap does.
// TMA brings a tile with its margin, zero-filled at the borders. Each warp owns eight channels of
// the tile, keeps their weights in registers, and uses each input row for all the outputs it feeds.
#pragma once

#include "kernels/launch.cuh"
#include "kernels/mma.cuh"
#include "kernels/sm90_depthwise_expand.cuh"

namespace onnxfuse::sm90_depthwise {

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

// The same for groups of 16, where a tap takes two registers.
template <int kWords>
__device__ __forceinline__ void load_wide_weights(const Params& p, int first_channel,
                                                  uint32_t (&to)[kWords]) {
  const int filter = first_channel + threadIdx.x % 32 / 4;
  const auto* from =
      static_cast<const uint32_t*>(p.weights) + filter * kWords * 4 + threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < kWords; ++i) to[i] = filter < p.out.filters ? from[i * 4] : 0;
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

template <class T, int kSize, int kStride, int kRows>
__device__ __forceinline__ void multiply_wide(const Params& p, const char* stage,
                                              const uint32_t (&weights)[2 * kSize * kSize],
                                              float (&sums)[4 * kRows]) {
  const int lane = threadIdx.x % 32, pitch = p.box_width * p.row_bytes;
  const int corner = (column_offset(p, lane % 16, kStride) & ~16) + lane / 16 * 16;
#pragma unroll
  for (int y = 0; y < (kRows - 1) * kStride + kSize; ++y) {
#pragma unroll
    for (int s = 0; s < kSize; ++s) {
      uint32_t inputs[4];
      load_matrices(stage + swizzled(corner + y * pitch + s * p.row_bytes, p.row_bytes), inputs);
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        if (const int r = y - row * kStride, tap = r * kSize + s; r >= 0 && r < kSize)
          mma<T>(sums + 4 * row, inputs, weights[2 * tap], weights[2 * tap + 1]);
    }
  }
}

// Writes the tile's part of the spatial mean. Tiles are added up later, in a fixed order.
template <int kRows>
__device__ __forceinline__ void write_sums(const Params& p, const Origin& origin, int filter,
                                           const float (&results)[4 * kRows]) {
  const int lane = threadIdx.x % 32, rows = p.out.extents[1].value() - origin.y;
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < 4 * kRows; ++i)
    if (i / 4 < rows) sums[i % 4] += results[i];
  const int columns = p.out.extents[2].value() - origin.x - lane / 4;
  if (columns <= 0) sums[0] = sums[1] = 0;
  if (columns <= (p.stacked ? 0 : 8)) sums[2] = sums[3] = 0;
  // Each exchange halves what a lane holds, down to one strip of one filter.
  const auto exchange = [&](float first, float second, int bit) {
    return (lane & bit ? second : first) + __shfl_xor_sync(~0u, lane & bit ? first : second, bit);
  };
  float sum = exchange(exchange(sums[0], sums[2], 16), exchange(sums[1], sums[3], 16), 8);
  sum += __shfl_xor_sync(~0u, sum, 4);
  if (!p.stacked) sum += __shfl_xor_sync(~0u, sum, 16);
  const int sample = origin.sample + lane / 16;
  if (lane & (p.stacked ? 4 : 20) || sample >= p.batch) return;
  const int64_t tile = sample * p.tiles_x.value() * p.tiles_y.value() + origin.index;
  p.sums[tile * p.out.filters + filter + lane / 8 % 2] = sum;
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
  if (p.sums) write_sums<kRows>(p, origin, filter, sums);
  const int pixel = lane % 8 + lane / 8 % 2 * (p.stacked ? 8 * kRows : 8);
  const int first = pixel * p.row_bytes + threadIdx.x / 32 * 16,
            pitch = (16 >> p.stacked) * p.row_bytes;
#pragma unroll
  for (int y = 0; y < kRows; ++y)
    cute::SM90_U32x2_STSM_N::copy(
        pack_pair<T>(sums[4 * y], sums[4 * y + 1]), pack_pair<T>(sums[4 * y + 2], sums[4 * y + 3]),
        *reinterpret_cast<cute::uint128_t*>(staging + swizzled(first + y * pitch, p.row_bytes)));
}

template <class T, Form kForm, int kSize, int kStride, int kRows>
__global__ __launch_bounds__(256,
                             blocks_per_sm(kSize)) void conv(const __grid_constant__ Params p) {
  constexpr bool kExpands = kForm == Form::kExpanded, kWide = kForm == Form::kWide;
  extern __shared__ __align__(1024) char memory[];
  // An expansion has one stage, and the second barrier is for its weights.
  Barrier* const full = reinterpret_cast<Barrier*>(memory + p.barriers_offset);
  int first_tile = blockIdx.x;
  const int slab_channel = p.slabs.peel(first_tile) * p.row_bytes / 2;
  const int first_channel = slab_channel + threadIdx.x / 32 * 8;
  const int filter = first_channel + threadIdx.x % 4 * 2;
  const auto fetch = [&](int tile, int stage) {
    if (tile >= p.tiles) return;
    const Origin origin(p, tile, kRows);
    const int left = origin.x * kStride - p.pad_left, top = origin.y * kStride - p.pad_top;
    full[stage].arrive_and_expect_tx(p.copy_bytes);
    if constexpr (kExpands)
      fetch_narrow_input(p, memory, full[0], left, top, origin.sample);
    else
      cute::SM90_TMA_LOAD_4D::copy(&p.input, word_of(full[stage]), kEvictNormal,
                                   memory + stage * p.stage_bytes, slab_channel, left, top,
                                   origin.sample);
  };

  release_next_kernel();
  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(&p.input), cute::prefetch_tma_descriptor(&p.output);
    full[0].init(1), full[1].init(1);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  if (!p.constant_weights) wait_for_inputs();
  if (kExpands && threadIdx.x == 0) fetch_expand_weights(p.expand, memory, full[1], slab_channel);
  if (kExpands && p.expand.bias && first_channel < p.out.filters)
    asm volatile("prefetch.global.L1 [%0];" ::"l"(p.expand.bias + first_channel));
  uint32_t weights[kSize * kSize * (kWide ? 2 : 1)];
  if constexpr (kWide)
    load_wide_weights(p, first_channel, weights);
  else
    load_weights(p, first_channel, weights);
  const float bias[2] = {p.out.bias_of(filter), p.out.bias_of(filter + 1)};
  wait_for_inputs();
  if (threadIdx.x == 0)
    for (int stage = 0; stage < p.stages; ++stage) fetch(first_tile + stage * p.tile_step, stage);
  if (kExpands) full[1].wait(0);

  RingPosition ring;
#pragma unroll 1
  for (int tile = first_tile, side = 0; tile < p.tiles; tile += p.tile_step, side ^= 1) {
    const Origin origin(p, tile, kRows);
    char* const stage = memory + p.stages_offset + ring.stage * p.stage_bytes;
    char* const results = memory + p.staging_offset + (kExpands ? 0 : side * p.staging_bytes);
    full[ring.stage].wait(ring.phase);
    if constexpr (kExpands) {
      const int group_channel = slab_channel + __shfl_sync(~0u, threadIdx.x / 128, 0) * 32;
      if (group_channel < p.out.filters) {
        expand<T>(p, memory, stage, group_channel);
        clear_padding(p, stage, origin.x * kStride - p.pad_left, origin.y * kStride - p.pad_top);
      }
      // Past the barrier the narrow input is free, and so is the staging buffer.
      if (threadIdx.x == 0) cute::tma_store_wait<0>();
      __syncthreads();
      if (threadIdx.x == 0) fetch(tile + p.tile_step, 0);
    }
    if (first_channel < p.out.filters) {
      float sums[4 * kRows];
#pragma unroll
      for (int i = 0; i < 4 * kRows; ++i) sums[i] = bias[i % 2];
      if constexpr (kWide) {
        multiply_wide<T, kSize, kStride, kRows>(p, stage, weights, sums);
      } else {
        multiply<T, kSize, kStride, kRows>(p, stage, weights, sums);
        repair<T, kSize, kStride>(p, stage, filter, sums);
        __syncwarp();
      }
      finish<T, kRows>(p, origin, filter, sums, results);
      cute::tma_store_fence();
    }
    // Past the barrier this stage is free, and so is the other side of the staging buffer.
    if (!kExpands && threadIdx.x == 0) cute::tma_store_wait<0>();
    __syncthreads();
    if (threadIdx.x == 0) {
      cute::SM90_TMA_STORE_4D::copy(&p.output, results, slab_channel, origin.x, origin.y,
                                    origin.sample);
      cute::tma_store_arrive();
      if (!kExpands) fetch(tile + p.stages * p.tile_step, ring.stage);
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

template <class T, Form kForm> void add_mobile_filters(KernelTable& table) {
  add_filter<T, kForm, 3, 1, 7, 4, 2>(table);
  add_filter<T, kForm, 3, 2, 7, 4, 2>(table);
  add_filter<T, kForm, 5, 1, 7, 2>(table);
  add_filter<T, kForm, 5, 2, 7, 4, 2>(table);
}

template <class T> void add_filters(KernelTable& table) {
  add_mobile_filters<T, Form::kPlain>(table);
  add_mobile_filters<T, Form::kExpanded>(table);
  add_filter<T, Form::kPlain, 7, 1, 7, 2>(table);
  add_filter<T, Form::kWide, 3, 1, 7, 2>(table);
  add_filter<T, Form::kWide, 3, 2, 7, 2>(table);
}

}  // namespace onnxfuse::sm90_depthwise
