// A 1x1 convolution and the depthwise one that it feeds, with the wide tensor kept on the chip.
//
// TMA brings a tile of the narrow input, which all warpgroups of a block read. Each expands it to
// 32 channels, margin included, as one plane of 16-byte pixels for each of its warps. The kernel is
// bound by its instruction count, so the tile's shape is fixed at compile time.
#pragma once

#include "kernels/depthwise/sm90/params.hpp"
#include "kernels/depthwise/sm90/staging.cuh"
#include "kernels/depthwise/tile.cuh"
#include "kernels/device/launch.cuh"
#include "kernels/device/sm90/wgmma.cuh"

namespace onnxfuse::sm90_depthwise {

// Runs the 1x1 convolution for kCount blocks of 64 pixels. `inputs` and `weights` are descriptors.
template <class T, int kCount, int kPlaneBytes, Repertoire kKnows>
__device__ __forceinline__ void expand_blocks(const Expand& e, uint64_t inputs, uint64_t weights,
                                              const float* bias, char* to) {
  const auto biases = Vector<float, 8>::load(bias);
  float sums[kCount][16];
#pragma unroll
  for (int i = 0; i < kCount * 16; ++i) sums[i / 16][i % 16] = biases[i % 16 / 4 * 2 + i % 2];
  pin_registers(sums);
  const int per_chunk = e.row_bytes / 32;
#pragma unroll 1
  for (int product = 0, k = 0; product < e.products; ++product, inputs += 2, weights += 2) {
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      Wgmma<T, 32>::from_shared(sums[i], inputs + i * 4 * e.row_bytes, weights);
    cute::warpgroup_commit_batch();
    if (++k == per_chunk) k = 0, inputs += e.input_chunk_step, weights += e.weight_chunk_step;
  }
  cute::warpgroup_wait<0>();
  pin_registers(sums);
  common::with_activation<T, kKnows>(e.epilogue, [&](auto activate) {
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const auto word = [&](int j) {
        const int at = i % 2 * 8 + 2 * j;
        return activate(sums[i / 2][at], sums[i / 2][at + 1]);
      };
      cute::SM90_U32x4_STSM_N::copy(
          word(0), word(1), word(2), word(3),
          *reinterpret_cast<cute::uint128_t*>(to + i / 2 * 64 * 16 + i % 2 * 2 * kPlaneBytes));
    }
  });
}

template <class T, int kSize, int kStride, int kRows, bool kStacked, Repertoire kKnows>
__global__ __launch_bounds__(128 * warpgroups_per_sm(kSize),
                             1) void expand_conv(const __grid_constant__ Params p) {
  constexpr int kWidth = reach(kStacked ? 8 : 16, kSize, kStride),
                kHeight = reach(kRows, kSize, kStride);
  constexpr int kPixels = (kWidth * kHeight) << kStacked, kBlocks = ceil_div(kPixels, 64),
                kPlaneBytes = kBlocks * 64 * 16;
  constexpr int kRounds = ceil_div(kBlocks, kSize == 3 ? 2 : 3),
                kAtOnce = ceil_div(kBlocks, kRounds);
  extern __shared__ __align__(1024) char memory[];
  const Expand& e = p.expand;
  Barrier* const full = reinterpret_cast<Barrier*>(memory + p.barriers_offset);
  Barrier *const empty = full + 2, *const weights_full = full + 4;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0), group = warp / 4;
  int first_tile = blockIdx.x;
  const int slab_channel = p.slabs.peel(first_tile) * (blockDim.x / 4),
            group_channel = slab_channel + group * 32;
  const int first_channel = slab_channel + warp * 8, filter = first_channel + lane % 4 * 2;
  char* const planes = memory + e.planes_offset + group * 4 * kPlaneBytes;
  char* const plane = planes + warp % 4 * kPlaneBytes;
  char* const results = memory + p.staging_offset + group * p.staging_bytes;
  float* const biases =
      reinterpret_cast<float*>(memory + e.bias_offset) + group * 32 + lane % 4 * 8;
  const auto fetch = [&](int tile, int stage) {
    const Origin origin(p, tile, kRows);
    full[stage].arrive_and_expect_tx(p.copy_bytes);
#pragma unroll 1
    for (int chunk = 0; chunk < e.chunks; ++chunk)
      cute::SM90_TMA_LOAD_4D::copy(&p.input, word_of(full[stage]), kEvictNormal,
                                   memory + stage * p.stage_bytes + chunk * e.input_chunk_bytes,
                                   chunk * e.row_bytes / 2, origin.x * kStride - p.pad_left,
                                   origin.y * kStride - p.pad_top, origin.sample);
  };

  release_next_kernel();
  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(&p.input), cute::prefetch_tma_descriptor(&p.output);
    const int groups = min(int(blockDim.x) / 128, ceil_div(p.out.filters - slab_channel, 32));
    full[0].init(1), full[1].init(1), empty[0].init(groups), empty[1].init(groups),
        weights_full->init(1);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  if (group_channel >= p.out.filters) return;
  if (!p.constant_weights) wait_for_inputs();
  if (warp == 0 && cute::elect_one_sync()) {
    weights_full->arrive_and_expect_tx(e.chunks * e.weight_chunk_bytes);
#pragma unroll 1
    for (int chunk = 0; chunk < e.chunks; ++chunk)
      cute::SM90_TMA_LOAD_2D::copy(&e.weights, word_of(*weights_full), kEvictNormal,
                                   memory + e.weights_offset + chunk * e.weight_chunk_bytes,
                                   chunk * e.row_bytes / 2, slab_channel);
  }
  const Filter<T, Form::kExpanded, kSize, kStride, kRows> weights(p, first_channel);
  const float2 expand_bias = e.bias && filter < p.out.filters
                                 ? *reinterpret_cast<const float2*>(e.bias + filter)
                                 : float2{};
  wait_for_inputs();
  if (warp == 0 && cute::elect_one_sync())
    for (int stage = 0; stage < p.stages && first_tile + stage * p.tile_step < p.tiles; ++stage)
      fetch(first_tile + stage * p.tile_step, stage);
  if (lane < 4) reinterpret_cast<float2*>(biases)[warp % 4] = expand_bias;
  const auto sync_group = [&] { cutlass::arch::NamedBarrier::sync(128, group); };
  sync_group();
  weights_full->wait(0);

  const uint64_t start = tile_descriptor(e.row_bytes) | cute::cast_smem_ptr_to_uint(memory) / 16;
  const uint64_t expand_weights = start + (e.weights_offset + group * 32 * e.row_bytes) / 16;
  char* const expanded = planes + lane / 16 * kPlaneBytes + (warp % 4 * 16 + lane % 16) * 16;
  const char* const corner =
      plane + (corner_of(lane % 16, kStride, kStacked, kPixels) + lane / 16) * 16;
  // Branches on whole warps keep the loop's arithmetic in the uniform registers.
  const auto leads = [&] { return warp % 4 == 0 && cute::elect_one_sync(); };
  RingPosition ring;
#pragma unroll 1
  for (int tile = first_tile; tile < p.tiles; tile += p.tile_step, ring.advance(p.stages)) {
    const uint64_t inputs = start + ring.stage * p.stage_bytes / 16;
    full[ring.stage].wait(ring.phase);
#pragma unroll 1
    for (int block = 0; block + kAtOnce <= kBlocks; block += kAtOnce)
      expand_blocks<T, kAtOnce, kPlaneBytes, kKnows>(
          e, inputs + block * 4 * e.row_bytes, expand_weights, biases, expanded + block * 64 * 16);
    if constexpr (constexpr int kRest = kBlocks % kAtOnce, kDone = kBlocks - kRest; kRest > 0)
      expand_blocks<T, kRest, kPlaneBytes, kKnows>(
          e, inputs + kDone * 4 * e.row_bytes, expand_weights, biases, expanded + kDone * 64 * 16);
    // Past the barrier the planes are complete, and the staging buffer is free.
    if (leads()) cute::tma_store_wait<0>();
    sync_group();
    if (leads()) empty[ring.stage].arrive();
    const auto refill = [&] {
      if (const int next = tile + p.stages * p.tile_step; warp == 0 && next < p.tiles) {
        empty[ring.stage].wait(ring.phase);
        if (cute::elect_one_sync()) fetch(next, ring.stage);
      }
    };
    if (p.stages == 1) refill();

    const Origin origin(p, tile, kRows);
    if (first_channel < p.out.filters) {
      clear_padding<kWidth, kHeight, 1 + kStacked>(
          e.borders, plane, origin.x * kStride - p.pad_left, origin.y * kStride - p.pad_top);
      float sums[4 * kRows];
      weights.apply(
          p, [&](int y, int x) { return corner + (y * kWidth + x) * 16; },
          [&](int pixel) { return plane + pixel * 16; }, sums);
      uint32_t words[2 * kRows];
      const float total = finish_common<T, kRows, kKnows>(p, origin, sums, words);
      stage_results<kRows>(results, 64, kStacked, warp % 4, words);
      if (p.sums) write_total(p, origin, filter, total);
    }
    sync_group();
    if (leads()) {
      cute::SM90_TMA_STORE_4D::copy(&p.output, results, group_channel, origin.x, origin.y,
                                    origin.sample);
      cute::tma_store_arrive();
    }
    if (p.stages > 1) refill();
  }
  if (leads()) cute::tma_store_wait<0>();
}

template <class T, int kSize, int kStride, int kRows, bool kStacked>
auto expanding_version_for(Repertoire needed) -> void (*)(Params) {
  return leanest<std::is_same_v<T, __half>, knows::kClamps, knows::kSilu>(needed, [](auto known) {
    return expand_conv<T, kSize, kStride, kRows, kStacked, decltype(known)::value>;
  });
}

template <class T, int kSize, int kStride, bool kStacked, int... kRows>
void add_expansion(KernelTable& table) {
  (add_variants(table, {kDataTypeOf<T>, Form::kExpanded, kSize, kStride, kRows, kStacked,
                        expanding_version_for<T, kSize, kStride, kRows, kStacked>}),
   ...);
}

template <class T> void add_expansions(KernelTable& table) {
  add_expansion<T, 3, 1, false, 7, 2>(table);
  add_expansion<T, 3, 1, true, 7>(table);
  add_expansion<T, 3, 2, false, 4, 2>(table);
  add_expansion<T, 3, 2, true, 7, 4, 2>(table);
  add_expansion<T, 5, 1, false, 7, 2>(table);
  add_expansion<T, 5, 1, true, 7>(table);
  add_expansion<T, 5, 2, false, 4, 2>(table);
  add_expansion<T, 5, 2, true, 7, 4>(table);
}

}  // namespace onnxfuse::sm90_depthwise
