// The kernel of image.hpp. Each family supplies its Products (sm80/ and sm90/products.cuh).
#pragma once

#include <algorithm>

#include "kernels/device/bytes.cuh"
#include "kernels/device/launch.cuh"
#include "kernels/device/sm90/shared_layout.hpp"
#include "kernels/epilogue/moments.cuh"
#include "kernels/stem/image.hpp"
#include "kernels/stem/image_tile.cuh"

namespace onnxfuse::image {

// Writes one swizzled tile of 32-byte rows for each product, zero where there is no element.
template <class T, class Rows, int kHeight, int kColumns>
__device__ __forceinline__ void arrange_weights(const Params& p, char* tiles) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;
  constexpr int kPerWord = Rows::kPerWord, kWords = Rows::kWords;
  constexpr int kAtOnce = 8;  // filters
  const int lane = threadIdx.x % 32, word = lane / 4 / kPerWord, width = p.kernel_width.value();
  int channel = lane;
  const int tap = p.kernel_width.peel(channel), length = width * p.channels;
  const int byte = lane % 4 * 4 + lane / 4 % kPerWord * 2;
  const int element = lane < length ? tap * p.channels + channel : 0;
#pragma unroll 1
  for (int first = threadIdx.x / 32 * kAtOnce; first < kColumns; first += 4 * kAtOnce) {
    // Filters past the last repeat it, and are never stored.
    Bits values[kAtOnce][kHeight];
#pragma unroll
    for (int i = 0; i < kAtOnce * kHeight; ++i) {
      const int filter = min(int(blockIdx.y) * kColumns + first + i / kHeight, p.out.filters - 1);
      values[i / kHeight][i % kHeight] =
          static_cast<const Bits*>(p.weights)[(filter * kHeight + i % kHeight) * length + element];
    }
#pragma unroll
    for (int row = 0; row < kHeight; ++row) {
      // An odd count of words is rounded up by one of zeros, after the last row.
      if (word >= kWords + (row == kHeight - 1 && kHeight * kWords % 2)) continue;
      const int index = row * kWords + word,
                offset = index / 2 * kColumns * 32 + index % 2 * 16 + byte;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int line = swizzled(Accumulator<T, 1, kColumns>::column_of(first + i) * 32, 32);
        Bits value = lane < length ? values[i][row] : 0;
        if constexpr (sizeof(T) == 4) value = round_to_tf32(__uint_as_float(value));
        *reinterpret_cast<Bits*>(tiles + (offset ^ line)) = value;
      }
    }
  }
}

// Quantizes a run that would have gone to `place` in an output of its own type.
template <class T>
__device__ __forceinline__ void store_bytes(const Params& p, const T* place, const uint4& run) {
  const Vector<T, 8> rounded{{run.x, run.y, run.z, run.w}};
  float values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = rounded[i];
  char* const to = static_cast<char*>(p.out.output) + (place - static_cast<T*>(p.out.output));
  *reinterpret_cast<uint2*>(to) = quantize(p.output_grid, values);
}

template <class T, int kHeight, int kStride, int kSlots, int kColumns, bool kPools, class Products,
          bool kConverts, int kBlocks>
__global__ __launch_bounds__(kThreads, kBlocks) void conv(const __grid_constant__ Params p) {
  if constexpr (!kMultiplies<T>) return absent();
  using Rows = Window<T, kHeight, kStride, kSlots, kConverts>;
  using Sums = Accumulator<T, 1, kColumns>;
  using Pool = Pooler<T, kColumns>;
  constexpr int kKept = kHeight - kStride;
  constexpr bool kMakesNorms = !kConverts && makes_norms(sizeof(T), kHeight, kStride);
  __shared__ __align__(1024) char tiles[Rows::kProducts * kColumns * 32];
  __shared__ __align__(16) float bias[kColumns];
  release_next_kernel();
  if (!p.constant_weights) wait_for_inputs();
  const float own_bias =
      threadIdx.x < kColumns ? bias_of(p.out, blockIdx.y * kColumns + threadIdx.x) : 0;
  arrange_weights<T, Rows, kHeight, kColumns>(p, tiles);
  if (threadIdx.x < kColumns) bias[threadIdx.x] = own_bias;
  if (kConverts && threadIdx.x < 32) Rows::keep_affine(p);
  Products::publish_weights();
  __syncthreads();
  wait_for_inputs();

  const Products products(tiles);
  const int group = threadIdx.x % 32 / 4, own_filter = threadIdx.x % 4 * Sums::kRun;
  const int first_filter = blockIdx.y * kColumns + own_filter;
#pragma unroll 1
  for (int first = blockIdx.x * 4; first < p.items; first += gridDim.x * 4) {
    // wgmma needs all four warps, so one without an item repeats the last and stores nothing.
    const int item = first + __shfl_sync(~0u, threadIdx.x / 32, 0);
    int sample = min(item, p.items - 1);
    const int strip = p.strips.peel(sample), first_row = p.bands.peel(sample) * p.band_rows;
    const int stored_x = strip * (kPools ? kPooledColumns : 16) + group;
    const int x = kPools ? 2 * stored_x - p.pool_left : stored_x;
    int y = kPools ? 2 * first_row - p.pool_top : first_row, top = y * kStride - p.pad_top;

    Rows window(p, sample, x, kPools ? 1 : 8);
    typename Rows::template Raw<kStride> raw;
    if constexpr (kKept > 0) {
      typename Rows::template Raw<kKept> kept;
      window.load(top, kept);
      window.prefetch(top + kKept, p.steps * kStride);
      window.push(top, kept);
    } else {
      window.prefetch(top, p.steps * kStride);
    }
    window.load(top += kKept, raw);

    // The next row of results. The input rows of the one after it load meanwhile.
    const auto convolve = [&](typename Pool::Row& row) {
      Sums accumulator;
      window.push(top, raw);
      products.sum(accumulator.sums, window.operands, [&] { window.load(top += kStride, raw); });
#pragma unroll
      for (int chunk = 0; chunk < Sums::kChunks; ++chunk) {
        const auto values =
            Vector<float, Sums::kRun>::load(bias + own_filter + chunk * Sums::kChunk);
#pragma unroll
        for (int i = 0; i < 2 * Sums::kRun; ++i)
          accumulator.at(i % 2, chunk, i / 2) += values[i / 2];
      }
      if (!kPools) common::activate<T>(p.out.common, accumulator.sums[0]);
      common::round<T>(p.out.common, accumulator.sums[0], row);
    };

    const int rows = item < p.items ? p.stored_height - first_row : 0;
    const auto filters_at = [&](int column) {
      return column < p.stored_width && (!kPools || group < kPooledColumns)
                 ? p.out.filters - first_filter
                 : 0;
    };
    const int filters[2] = {filters_at(stored_x), filters_at(stored_x + 8)};
    T* to = output_at<T>(p.out, (sample * p.stored_height + first_row) * p.stored_width + stored_x,
                         first_filter);
    const auto store = [&](int index, int side, int chunk, const uint4& run) {
      if (index >= rows || chunk * Sums::kChunk >= filters[side]) return;
      T* const place = to + side * 8 * int64_t{p.out.output_pitch} + chunk * Sums::kChunk;
      if constexpr (kConverts)
        if (p.byte_output) return store_bytes(p, place, run);
      *reinterpret_cast<uint4*>(place) = run;
    };
    const auto next_row_exists = [&] { return unsigned(y++) < p.out.extents[1].value(); };
    std::conditional_t<kMakesNorms, RunningMoments<T, Sums>, std::nullptr_t> moments;
    typename Pool::Row row;
    if constexpr (kPools) {
      convolve(row);
      if (!next_row_exists()) {
#pragma unroll
        for (uint32_t& word : row) word = Pool::kLowest;
      }
    }
#pragma unroll 1
    for (int index = 0; index < p.band_rows;
         ++index, to += int64_t{p.stored_width} * p.out.output_pitch) {
      if constexpr (kPools) {
        typename Pool::Row highest;
        memcpy(highest, row, sizeof row);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          convolve(row);
          if (next_row_exists()) Pool::take(highest, row);
        }
        const unsigned width = p.out.extents[2].value();
        const bool missing[2] = {unsigned(x) >= width, unsigned(x + 1) >= width};
#pragma unroll
        for (int chunk = 0; chunk < Sums::kChunks; ++chunk)
          store(index, 0, chunk, Pool::across(highest, chunk, missing));
      } else {
        convolve(row);
#pragma unroll
        for (int i = 0; i < 2 * Sums::kChunks; ++i)
          store(index, i % 2, i / 2, Sums::run_of(row, i % 2, i / 2));
      }
      if constexpr (kMakesNorms) {
        if (!p.partials || index >= rows) continue;
        Sums stored;
        stored.first_filter = first_filter, stored.end_filter = p.out.filters;
        for (const int side : {0, 1})
          stored.pixels[side] = stored_x + side * 8 < p.stored_width ? 0 : -1;
        moments.add(stored, row);
        const int parts = p.bands.value() * p.strips.value();
        if (index + 1 == min(rows, p.band_rows))
          moments.flush(
              stored,
              p.partials + int64_t{sample} * p.out.filters * parts + (item - sample * parts),
              parts);
      }
    }
  }
}

// Adds one kernel, once for each count of resident blocks.
template <class T, int kHeight, int kStride, int kSlots, int kColumns, bool kPools, class Products,
          bool kConverts, int... kBlocks>
void add_kernel(KernelTable& table) {
  for (const int blocks : {kBlocks...})
    add_variant(table, {Products::kFamily, kDataTypeOf<T>, kHeight, kStride, kSlots, kColumns,
                        kPools, kConverts, blocks,
                        conv<T, kHeight, kStride, kSlots, kColumns, kPools, Products, kConverts,
                             std::max({kBlocks...})>});
}

}  // namespace onnxfuse::image
