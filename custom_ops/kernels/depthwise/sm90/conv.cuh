// Depthwise and small-group convolution on tensor cores, for square 2-D filters in 16-bit types.
//
// TMA brings a tile with its margin, zero-filled at the borders, and each warp takes eight
// channels.
#pragma once

#include "kernels/depthwise/sm90/params.hpp"
#include "kernels/depthwise/sm90/staging.cuh"
#include "kernels/depthwise/tile.cuh"
#include "kernels/device/launch.cuh"

namespace onnxfuse::sm90_depthwise {

template <class T, Form kForm, int kSize, int kStride, int kRows, Repertoire kKnows>
__global__ __launch_bounds__(256, warpgroups_per_sm(kSize) /
                                      2) void conv(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  constexpr bool kWide = kForm == Form::kWide;
  Barrier* const full = reinterpret_cast<Barrier*>(memory + p.barriers_offset);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const Slab slab(p);
  const int first_channel = slab.first_filter + warp * 8, filter = first_channel + lane % 4 * 2;
  const int chunk = (p.multiplier.divide(first_channel) - slab.first_input) / 8;
  const auto fetch = [&](int tile, int stage) {
    if (tile >= slab.end_tile) return;
    const Origin origin = Origin(p, tile, kRows).dilated(p, kRows);
    full[stage].arrive_and_expect_tx(p.copy_bytes);
    cute::SM90_TMA_LOAD_4D::copy(&p.input, word_of(full[stage]), kEvictNormal,
                                 memory + stage * p.stage_bytes, slab.first_input,
                                 origin.x * kStride - p.pad_left, origin.y * kStride - p.pad_top,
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
  const Filter<T, kForm, kSize, kStride, kRows> weights(p, first_channel);
  const int corner =
      corner_of(lane % 16, kStride, p.stacked, p.box_pixels) * p.row_bytes +
      (kWide ? (warp & ~1) * 16 + lane / 16 * 16 : chunk * 16 + lane / 16 * p.row_bytes);
  wait_for_inputs();
  if (threadIdx.x == 0)
    for (int stage = 0; stage < p.stages; ++stage)
      fetch(slab.first_tile + stage * p.tile_step, stage);

  RingPosition ring;
#pragma unroll 1
  for (int tile = slab.first_tile; tile < slab.end_tile; tile += p.tile_step) {
    const Origin origin = Origin(p, tile, kRows).dilated(p, kRows);
    char* const results = memory + p.staging_offset + ring.stage * p.staging_bytes;
    full[ring.stage].wait(ring.phase);
    if (first_channel < p.out.filters) {
      const char* stage = memory + ring.stage * p.stage_bytes;
      const auto input_at = [&](int y, int x) {
        return stage + swizzled(corner + (y * p.box_width + x) * p.row_bytes, p.row_bytes);
      };
      const auto pixel_at = [&](int pixel) {
        return stage + swizzled(pixel * p.row_bytes + chunk * 16, p.row_bytes);
      };
      float sums[4 * kRows];
      weights.apply(p, input_at, pixel_at, sums);
      uint32_t words[2 * kRows];
      float total = 0;
      choose_epilogue<false, kKnows>(
          p.out, [&] { total = finish_common<T, kRows, kKnows>(p, origin, sums, words); },
          [&] { finish_general<T, kRows>(p, origin, filter, sums, words); });
      stage_results<kRows>(results, p.row_bytes, p.stacked, warp, words);
      if (p.sums) write_total(p, origin, filter, total);
    }
    // Past the barrier this stage is free, and so is the other stage's staging buffer.
    if (threadIdx.x == 0) cute::tma_store_wait<0>();
    __syncthreads();
    if (threadIdx.x == 0) {
      cute::SM90_TMA_STORE_4D::copy(&p.output, results, slab.first_filter, origin.x, origin.y,
                                    origin.sample);
      cute::tma_store_arrive();
      fetch(tile + p.stages * p.tile_step, ring.stage);
    }
    ring.advance(p.stages);
  }
  if (threadIdx.x == 0) cute::tma_store_wait<0>();
}

template <class T, Form kForm, int kSize, int kStride, int kRows>
auto plain_version_for(Repertoire needed) -> void (*)(Params) {
  return leanest<std::is_same_v<T, __half>, knows::kCurves>(needed, [](auto known) {
    return conv<T, kForm, kSize, kStride, kRows, decltype(known)::value>;
  });
}

template <class T, Form kForm, int kSize, int kStride, int... kRows>
void add_filter(KernelTable& table) {
  (add_variants(table, {kDataTypeOf<T>, kForm, kSize, kStride, kRows, false,
                        plain_version_for<T, kForm, kSize, kStride, kRows>}),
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
