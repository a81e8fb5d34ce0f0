// The first layer of an image network, with the max pool that may follow it.
//
// A warp walks down a strip of 16 output columns. It reads each input row once, in the user's own
// layout and type, straight into the registers that wgmma multiplies, and keeps it there for all
// the outputs that it feeds. Only the weights lie in shared memory.
#pragma once

#include "kernels/device/launch.cuh"
#include "kernels/device/mma.cuh"
#include "kernels/device/sm90/wgmma.cuh"
#include "kernels/epilogue/accumulator.cuh"

namespace onnxfuse::sm90_image {

inline constexpr int kThreads = 128;
inline constexpr int kPooledColumns = 7;  // what a 3x3 pool of stride 2 makes of one strip

struct Params {
  OutputStage out;  // with a common epilogue and no residual
  const void *input, *weights;
  int float_input, constant_weights, channels;
  unsigned sample_stride, channel_stride, row_stride, pixel_stride;
  int height, width, pad_top, pad_left, stride_x, dilation_x;
  Divisor kernel_width;
  Divisor strips, bands;  // an item is one warp's work: a strip of a band of a sample
  int band_rows, steps;   // stored rows, and rows of the convolution, of one band
  int items;
  int pool_top, pool_left, stored_height, stored_width;
};

// A filter's row has up to 4 * kSlots elements, channel by channel. Lane q of a quad holds elements
// q, q + 4 and so on, in kWords registers, for each of its two pixels.
template <class T, int kHeight, int kStride, int kSlots> class Window {
 public:
  static constexpr int kPerWord = 4 / sizeof(T), kWords = ceil_div(kSlots, kPerWord);
  static constexpr int kProducts = ceil_div(kHeight * kWords, 2);
  template <int kRows> using Raw = uint32_t[kRows][kSlots][2];

  uint32_t operands[kProducts][4] = {};

  // This lane's pixels are the output columns x and x + distance. Padding is read from the nearest
  // pixel and then masked, which costs less than a predicate for each load.
  __device__ __forceinline__ Window(const Params& p, int sample, int x, int distance)
      : p_(p), image_(sample * p.sample_stride) {
#pragma unroll
    for (int i = 0; i < 2 * kSlots; ++i) {
      int channel = i / 2 * 4 + threadIdx.x % 4;
      const int tap = p.kernel_width.peel(channel);
      const int column = (x + i % 2 * distance) * p.stride_x + tap * p.dilation_x - p.pad_left;
      offsets_[i / 2][i % 2] = min(channel, p.channels - 1) * p.channel_stride +
                               min(max(column, 0), p.width - 1) * p.pixel_stride;
      if (channel < p.channels && unsigned(column) < p.width)
        masks_[i / 2 / kPerWord][i % 2] |= kPerWord == 1 ? ~0u : 0xffffu << i / 2 % 2 * 16;
    }
  }

  // Asks L2 for `count` rows of the strip from `top`.
  __device__ __forceinline__ void prefetch(int top, int count) const {
    const int lane = threadIdx.x % 32, side = lane / 4 % 2;
    const unsigned left = __shfl_sync(~0u, offsets_[0][0], 0);
    const unsigned right = __shfl_sync(~0u, offsets_[0][1], 28);
    const unsigned offset =
        min(lane % 4, p_.channels - 1) * p_.channel_stride + (side ? right : left);
#pragma unroll 1
    for (int y = max(top, 0) + lane / 8; y < min(top + count, p_.height); y += 4) {
      const uint64_t index = image_ + offset + y * p_.row_stride;
      asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(p_.input) +
                                                    index * (p_.float_input ? 4 : 2)));
    }
  }

  template <int kRows> __device__ __forceinline__ void load(int top, Raw<kRows>& raw) const {
    if (sizeof(T) == 4 || p_.float_input)
      load_as<uint32_t>(top, raw);
    else
      load_as<uint16_t>(top, raw);
  }

  // Moves the window down by the rows that load() read from `top`.
  template <int kRows> __device__ __forceinline__ void push(int top, const Raw<kRows>& raw) {
#pragma unroll
    for (int i = 0; i < (kHeight - kRows) * kWords * 2; ++i) at(i) = at(i + kRows * kWords * 2);
    if constexpr (sizeof(T) == 4)
      append(top, raw, [](uint32_t x, uint32_t) { return round_to_tf32(__uint_as_float(x)); });
    else if (p_.float_input)
      append(top, raw, [](uint32_t x, uint32_t y) {
        return pack_pair<T>(__uint_as_float(x), __uint_as_float(y));
      });
    else
      append(top, raw, [](uint32_t x, uint32_t y) { return __byte_perm(x, y, 0x5410); });
  }

  // Writes one swizzled tile of 32-byte rows for each product, zero where there is no element.
  template <int kColumns>
  static __device__ __forceinline__ void arrange_weights(const Params& p, char* tiles) {
    using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;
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
        values[i / kHeight][i % kHeight] = static_cast<const Bits*>(
            p.weights)[(filter * kHeight + i % kHeight) * length + element];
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

 private:
  __device__ __forceinline__ uint32_t& at(int i) { return operands[i / 4][i % 4]; }

  template <class Bits, int kRows>
  __device__ __forceinline__ void load_as(int top, Raw<kRows>& raw) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const unsigned row = image_ + min(max(top + r, 0), p_.height - 1) * p_.row_stride;
#pragma unroll
      for (int i = 0; i < 2 * kSlots; ++i)
        raw[r][i / 2][i % 2] = static_cast<const Bits*>(p_.input)[row + offsets_[i / 2][i % 2]];
    }
  }

  template <int kRows, class Pack>
  __device__ __forceinline__ void append(int top, const Raw<kRows>& raw, Pack pack) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const uint32_t inside = opaque(unsigned(top + r) < p_.height ? ~0u : 0);
#pragma unroll
      for (int i = 0; i < 2 * kWords; ++i) {
        const int slot = i / 2 * kPerWord;
        at((kHeight - kRows + r) * kWords * 2 + i) =
            pack(raw[r][slot][i % 2], raw[r][min(slot + 1, kSlots - 1)][i % 2]) &
            masks_[i / 2][i % 2] & inside;
      }
    }
  }

  const Params& p_;
  const unsigned image_;
  unsigned offsets_[kSlots][2];
  uint32_t masks_[kWords][2] = {};
};

// A 3x3 max pool of stride 2, on rounded results. Lane group g holds the strip's columns 2g and
// 2g + 1.
template <class T, int kColumns> struct Pooler {
  using Sums = Accumulator<T, 1, kColumns>;
  static constexpr int kWords = kColumns / 2 * sizeof(T) / 4;
  using Row = uint32_t[kWords];
  static constexpr uint32_t kLowest = sizeof(T) == 4              ? 0xff800000
                                      : std::is_same_v<T, __half> ? 0xfc00fc00
                                                                  : 0xff80ff80;

  static __device__ __forceinline__ uint32_t larger(uint32_t a, uint32_t b) {
    if constexpr (sizeof(T) == 4)
      return __float_as_uint(max_keeping_nan(__uint_as_float(a), __uint_as_float(b)));
    else
      return max_of_pairs<T>(a, b);
  }

  static __device__ __forceinline__ void take(Row& highest, const Row& row) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) highest[i] = larger(highest[i], row[i]);
  }

  // Pools across the strip. `missing` says which of this lane's two columns are padding.
  static __device__ __forceinline__ uint4 across(const Row& row, int chunk,
                                                 const bool (&missing)[2]) {
    const uint4 left = Sums::run_of(row, 0, chunk), right = Sums::run_of(row, 1, chunk);
    const auto pool = [&](uint32_t a, uint32_t b) {
      a = missing[0] ? kLowest : a, b = missing[1] ? kLowest : b;
      return larger(larger(a, b), __shfl_down_sync(~0u, a, 4));
    };
    return {pool(left.x, right.x), pool(left.y, right.y), pool(left.z, right.z),
            pool(left.w, right.w)};
  }
};

// Registers decide this.
constexpr int blocks_per_sm(int size, int height, int columns) {
  return height > 3 ? (size == 4 ? 2 : 3) : columns > 32 ? 4 : 6;
}

template <class T, int kHeight, int kStride, int kSlots, int kColumns, bool kPools>
__global__ __launch_bounds__(kThreads,
                             blocks_per_sm(sizeof(T), kHeight,
                                           kColumns)) void conv(const __grid_constant__ Params p) {
  using Rows = Window<T, kHeight, kStride, kSlots>;
  using Sums = Accumulator<T, 1, kColumns>;
  using Pool = Pooler<T, kColumns>;
  constexpr int kKept = kHeight - kStride;
  __shared__ __align__(1024) char tiles[Rows::kProducts * kColumns * 32];
  __shared__ __align__(16) float bias[kColumns];
  release_next_kernel();
  if (!p.constant_weights) wait_for_inputs();
  const float own_bias =
      threadIdx.x < kColumns ? p.out.bias_of(blockIdx.y * kColumns + threadIdx.x) : 0;
  Rows::template arrange_weights<kColumns>(p, tiles);
  if (threadIdx.x < kColumns) bias[threadIdx.x] = own_bias;
  cutlass::arch::fence_view_async_shared();
  __syncthreads();
  wait_for_inputs();

  const uint64_t weights = tile_descriptor(32) | cute::cast_smem_ptr_to_uint(tiles) / 16;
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
    {
      typename Rows::template Raw<kKept> kept;
      window.load(top, kept);
      window.prefetch(top + kKept, p.steps * kStride);
      window.push(top, kept);
    }
    window.load(top += kKept, raw);

    // The next row of results. The input rows of the one after it load meanwhile.
    const auto convolve = [&](typename Pool::Row& row) {
      Sums accumulator;
      window.push(top, raw);
      pin_registers(window.operands);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < Rows::kProducts; ++i)
        Wgmma<T, kColumns>::from_registers(accumulator.sums[0], window.operands[i],
                                           weights + i * kColumns * 2, i > 0);
      cute::warpgroup_commit_batch();
      window.load(top += kStride, raw);
      cute::warpgroup_wait<0>();
      pin_registers(accumulator.sums), pin_registers(window.operands);
#pragma unroll
      for (int chunk = 0; chunk < Sums::kChunks; ++chunk) {
        const auto values =
            Vector<float, Sums::kRun>::load(bias + own_filter + chunk * Sums::kChunk);
#pragma unroll
        for (int i = 0; i < 2 * Sums::kRun; ++i)
          accumulator.at(i % 2, chunk, i / 2) += values[i / 2];
      }
      if (!kPools) p.out.common.activate<T>(accumulator.sums[0]);
      p.out.common.round<T>(accumulator.sums[0], row);
    };

    const int rows = item < p.items ? p.stored_height - first_row : 0;
    const auto filters_at = [&](int column) {
      return column < p.stored_width && (!kPools || group < kPooledColumns)
                 ? p.out.filters - first_filter
                 : 0;
    };
    const int filters[2] = {filters_at(stored_x), filters_at(stored_x + 8)};
    T* to = p.out.output_at<T>((sample * p.stored_height + first_row) * p.stored_width + stored_x,
                               first_filter);
    const auto store = [&](int index, int side, int chunk, const uint4& run) {
      if (index < rows && chunk * Sums::kChunk < filters[side])
        *reinterpret_cast<uint4*>(to + side * 8 * int64_t{p.out.output_pitch} +
                                  chunk * Sums::kChunk) = run;
    };
    const auto next_row_exists = [&] { return unsigned(y++) < p.out.extents[1].value(); };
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
    }
  }
}

}  // namespace onnxfuse::sm90_image
