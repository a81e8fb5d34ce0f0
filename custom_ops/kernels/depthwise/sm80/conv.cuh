// Depthwise and small-group convolution on tensor cores, for square 2-D filters in 16-bit types
// and in int8.
//
// A block copies a tile with its margin, and each warp takes 16 bytes of channels. The results take
// the place of the inputs, so that they leave in whole lines and need no shared memory of their
// own.
#pragma once

#include "kernels/depthwise/sm80/bytes.cuh"
#include "kernels/depthwise/sm80/copies.cuh"
#include "kernels/device/launch.cuh"

namespace onnxfuse::sm80_depthwise {

// Where a chunk of a pixel lies in its line. Eight pixels a stride apart are in different banks.
__device__ __forceinline__ int offset_in_line(const Params& p, int pixel, int chunk) {
  const int offset = pixel * p.row_bytes + chunk * 16;
  return offset ^ (offset >> p.swizzle_shift & p.swizzle_mask);
}

template <class T, Form kForm, int kSize, int kStride, int kRows>
__global__ __launch_bounds__(256, threads_per_sm(kForm, kSize, kTuring) /
                                      256) void conv(const __grid_constant__ Params p) {
  if constexpr (!kMultiplies<T>) return absent();
  extern __shared__ __align__(128) char memory[];
  constexpr bool kWide = kForm == Form::kWide;
  constexpr bool kHolds = kTuring && holds_next_tile(kForm, kSize);
  constexpr int kHeight = reach(kRows, kSize, kStride), kBytes = sizeof(T), kChunk = 16 / kBytes;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int step = kStride == 1 ? p.dilation.value() : 1;
  const Slab slab(p, kBytes);
  const int first_channel = slab.first_filter + warp * kChunk,
            filter = first_channel + lane % 4 * 2;
  const int slab_end =
      p.multiplier.divide(min(slab.first_filter + p.row_bytes / kBytes, p.out.filters) - 1) + 1;
  const int chunk = (p.multiplier.divide(first_channel) - slab.first_input) / kChunk;
  const auto origin_of = [&](int tile) {
    const Origin origin(p, tile, kRows);
    return kStride == 1 ? origin.dilated(p, kRows) : origin;
  };
  const auto columns = [&](int tile, int stage_offset) {
    return tile_columns<kStride, kBytes>(
        p, origin_of(tile), step, slab.first_input, slab_end, p.line_bytes,
        [&p, stage_offset](bool second, int x, int chunk) {
          return memory + stage_offset + offset_in_line(p, second * p.box_width + x, chunk);
        });
  };
  HeldTile<kHeight, kStride> held;
  const auto fetch = [&](int tile, int stage_offset) {
    if constexpr (kHolds)
      held.start(p, columns(tile, 0));
    else
      fetch_tile<kHeight>(p, columns(tile, stage_offset));
  };
  // The first pixel that an output column reads, within a line.
  const auto corner = [&](int column) {
    return corner_of(column, kStride, p.stacked, 2 * p.box_width);
  };

  release_next_kernel();
  wait_for_inputs();
  fetch(slab.first_tile, 0);
  const std::conditional_t<kForm == Form::kBytes, ByteFilter<kSize, kStride, kRows>,
                           Filter<T, kForm, kSize, kStride, kRows>>
      weights(p, first_channel);
  int taps[kSize];
#pragma unroll
  for (int x = 0; x < kSize; ++x)
    taps[x] = kWide ? offset_in_line(p, corner(lane % 16) + x, (warp & ~1) + lane / 16)
                    : offset_in_line(p, corner(lane % 16) + x + lane / 16, chunk);
  int place = threadIdx.x;
  const int stored_chunk = p.source.chunks.peel(place);

  const int other_stage = (p.stages - 1) * p.stage_bytes;
  int stage_offset = 0;
#pragma unroll 1
  for (int tile = slab.first_tile; tile < slab.end_tile; tile += p.tile_step) {
    // Past this barrier the last tile's results have left, and their stage is free.
    finish_copies();
    if constexpr (kHolds) {
      held.land(p, columns(tile, 0));
      if (tile + p.tile_step < slab.end_tile) fetch(tile + p.tile_step, 0);
      __syncthreads();
    } else if (const int next = tile + (p.stages - 1) * p.tile_step;
               next != slab.first_tile && next < slab.end_tile) {
      fetch(next, other_stage - stage_offset);
      if (p.stages == 1) finish_copies();
    }
    const Origin origin = origin_of(tile);
    char* const stage = memory + stage_offset;
    const bool works = first_channel < p.out.filters;
    uint32_t words[2 * kRows];
    const auto input_at = [&](int y, int x) { return stage + y * p.line_bytes + taps[x]; };
    if constexpr (kForm == Form::kBytes) {
      if (works) weights.run(p, origin, input_at, words);
      __syncwarp();
    } else if (works) {
      const auto pixel_at = [&](int pixel) {
        const int row =
            p.stacked ? pixel / reach(8, kSize, kStride) : pixel / reach(16, kSize, kStride);
        const int x = pixel + (row / kHeight - row) * p.box_width;
        return stage + row % kHeight * p.line_bytes + offset_in_line(p, x, chunk);
      };
      float sums[4 * kRows];
      weights.apply(p, input_at, pixel_at, sums);
      const auto common = [&] {
        const float total = finish_common<T, kRows>(p, origin, sums, words);
        if (p.sums) write_total(p, origin, filter, total);
      };
      if constexpr (is_general(kRows, kStride))
        choose_epilogue(p.out, common,
                        [&] { finish_general<T, kRows>(p, origin, filter, sums, words); });
      else
        common();
    }
    // Only in these cases does a warp read where another writes.
    if (kWide || p.multiplier.value() > 1) __syncthreads();
    if (works) {
      const auto top = [&](int column) {
        return stage + offset_in_line(p, corner(column), warp) + lane % 4 * 4;
      };
      stage_results<kRows>({top(lane / 4), top(lane / 4 + 8)}, p.line_bytes, words);
    }
    __syncthreads();
    if (kForm != Form::kBytes || !(p.bytes.parts & ByteStage::kHalves))
      store_column<T, kRows>(p, origin, step, place, slab.first_filter + stored_chunk * kChunk,
                             stage + offset_in_line(p, corner(place % 16), stored_chunk),
                             p.line_bytes);
    stage_offset = other_stage - stage_offset;
  }
}

template <class T, Form kForm, int kSize, int kStride, int... kRows>
void add_filter(KernelTable& table) {
  (add_variants(table, {{kDataTypeOf<T>, kForm, kSize, kStride, kRows, false},
                        conv<T, kForm, kSize, kStride, kRows>}),
   ...);
}

// The build's budget leaves most of the short tiles to float16.
template <class T> void add_filters(KernelTable& table) {
  using enum Form;
  add_filter<T, kPlain, 3, 1, 7, 2>(table);
  add_filter<T, kPlain, 3, 2, 4>(table);
  add_filter<T, kPlain, 5, 1, 7>(table);
  add_filter<T, kPlain, 5, 2, 4>(table);
  add_filter<T, kPlain, 7, 1, 7>(table);
  add_filter<T, kPlain, 7, 2, 4>(table);
  add_filter<T, kWide, 3, 1, 7>(table);
  add_filter<T, kWide, 3, 2, 4>(table);
  add_filter<T, kRectified, 3, 1, 7>(table);
  if constexpr (std::is_same_v<T, __half>) {
    add_filter<T, kPlain, 3, 2, 2>(table);
    add_filter<T, kPlain, 5, 1, 2>(table);
    add_filter<T, kPlain, 5, 2, 2>(table);
    add_filter<T, kPlain, 7, 1, 2>(table);
    add_filter<T, kWide, 3, 1, 2>(table);
  }
}

}  // namespace onnxfuse::sm80_depthwise
