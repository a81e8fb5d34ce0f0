// The first layer of an image network, with the max pool that may follow it.
//
// A warp walks down a strip of 16 output columns. It reads each input row once, in the user's own
// layout and type, straight into the registers that wgmma multiplies, and keeps it there for all
// the outputs that it feeds. Only the weights lie in shared memory.
#pragma once

#include "kernels/accumulator.cuh"
#include "kernels/launch.cuh"
#include "kernels/mma.cuh"
#include "kernels/pairs.cuh"
#include "kernels/sm90_wgmma.cuh"

namespace onnxfuse::sm90_image {

inline constexpr int kThreads = 128;
inline constexpr int kPooledColumns = 7;  // what a 3x3 pool of stride 2 makes of one strip

struct Params {
  OutputStage out;
  const char* input;
  const void* weights;
  int float_input, constant_weights, channels;
  int64_t sample_bytes;
  unsigned channel_bytes, row_bytes, pixel_bytes;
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
      : p_(p), image_(p.input + sample * p.sample_bytes) {
#pragma unroll
    for (int i = 0; i < 2 * kSlots; ++i) {
      int channel = i / 2 * 4 + threadIdx.x % 4;
      const int tap = p.kernel_width.peel(channel);
      const int column = (x + i % 2 * distance) * p.stride_x + tap * p.dilation_x - p.pad_left;
      offsets_[i / 2][i % 2] = min(channel, p.channels - 1) * p.channel_bytes +
                               min(max(column, 0), p.width - 1) * p.pixel_bytes;
      if (channel < p.channels && unsigned(column) < p.width)
        masks_[i / 2 / kPerWord][i % 2] |= kPerWord == 1 ? ~0u : 0xffffu << i / 2 % 2 * 16;
    }
  }

  // Asks L2 for `count` rows of the strip from `top`.
  __device__ __forceinline__ void prefetch(int top, int count) const {
    const int lane = threadIdx.x % 32, side = lane / 4 % 2;
    const unsigned left = __shfl_sync(~0u, offsets_[0][0], 0);
    const unsigned right = __shfl_sync(~0u, offsets_[0][1], 28);
    const char* from =
        image_ + min(lane % 4, p_.channels - 1) * p_.channel_bytes + (side ? right : left);
    for (int y = max(top, 0) + lane / 8; y < min(top + count, p_.height); y += 4)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(from + y * p_.row_bytes));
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
    constexpr int kAtOnce = 8;  // filters
    const int lane = threadIdx.x % 32, word = lane / 4 / kPerWord, width = p.kernel_width.value();
    int channel = lane;
    const int tap = p.kernel_width.peel(channel), length = width * p.channels;
    const int byte = lane % 4 * 4 + lane / 4 % kPerWord * 2;
#pragma unroll 1
    for (int first = threadIdx.x / 32 * kAtOnce; first < kColumns; first += 4 * kAtOnce) {
      T values[kAtOnce][kHeight];
#pragma unroll
      for (int i = 0; i < kAtOnce * kHeight; ++i) {
        const int filter = blockIdx.y * kColumns + first + i / kHeight;
        const int index = (filter * kHeight + i % kHeight) * length + tap * p.channels + channel;
        values[i / kHeight][i % kHeight] =
            lane < length && filter < p.out.filters ? static_cast<const T*>(p.weights)[index] : T{};
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * kHeight; ++i) {
        // An odd count of words is rounded up by one of zeros, after the last row.
        const int row = i % kHeight, spare = row == kHeight - 1 && kHeight * kWords % 2;
        const int index = row * kWords + word;
        const int line =
            index / 2 * kColumns + Accumulator<T, 1, kColumns>::column_of(first + i / kHeight);
        T* to = reinterpret_cast<T*>(tiles + swizzled(line * 32 + index % 2 * 16 + byte, 32));
        T value = values[i / kHeight][row];
        if constexpr (sizeof(T) == 4) value = __uint_as_float(round_to_tf32(value));
        if (word < kWords + spare) *to = value;
      }
    }
  }

 private:
  __device__ __forceinline__ uint32_t& at(int i) { return operands[i / 4][i % 4]; }

  template <class Bits, int kRows>
  __device__ __forceinline__ void load_as(int top, Raw<kRows>& raw) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const char* row = image_ + min(max(top + r, 0), p_.height - 1) * p_.row_bytes;
#pragma unroll
      for (int i = 0; i < 2 * kSlots; ++i)
        raw[r][i / 2][i % 2] = *reinterpret_cast<const Bits*>(row + offsets_[i / 2][i % 2]);
    }
  }

  template <int kRows, class Pack>
  __device__ __forceinline__ void append(int top, const Raw<kRows>& raw, Pack pack) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const uint32_t inside = unsigned(top + r) < p_.height ? ~0u : 0;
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
  const char* image_;
  unsigned offsets_[kSlots][2];
  uint32_t masks_[kWords][2] = {};
};

// A 3x3 max pool of stride 2. Lane group g holds the strip's columns 2g and 2g + 1.
template <class T, int kColumns> class Pooler {
  using Sums = Accumulator<T, 1, kColumns>;
  using Run = typename Sums::Run;
  static constexpr int kWords = kColumns / 4 * sizeof(T) / 4;  // of one pixel
  static constexpr uint32_t kLowest = sizeof(T) == 4              ? 0xff800000
                                      : std::is_same_v<T, __half> ? 0xfc00fc00
                                                                  : 0xff80ff80;

 public:
  // Takes row `y` of the convolution, the band's row `step`, at columns x and x + 1. Every second
  // row completes a pooled row, which goes to `pixel` unless that is negative.
  __device__ __forceinline__ void add(const OutputStage& out, Sums& sums, int step, int y, int x,
                                      int pixel) {
    out.finish(
        sums.sums[0], sums.first_filter,
        [](int i) {
          return i / 4 % Sums::kChunks * Sums::kChunk + i / 4 / Sums::kChunks * 2 + i % 2;
        },
        [] {});
    uint32_t row[2][kWords];
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i) {
      const int side = i / kWords, chunk = i % kWords / 4, word = i % 4;
      if constexpr (sizeof(T) == 4)
        row[side][i % kWords] = __float_as_uint(sums.at(side, chunk, word));
      else
        row[side][i % kWords] =
            pack_pair<T>(sums.at(side, chunk, 2 * word), sums.at(side, chunk, 2 * word + 1));
    }
    if (unsigned(y) >= out.extents[1].value())
      each([&](int side, int i) { row[side][i] = kLowest; });
    if (step > 0)
      each([&](int side, int i) { held_[side][i] = larger(held_[side][i], row[side][i]); });
    if (step % 2) return;
    if (step > 0) store(out, sums, x, pixel);
    each([&](int side, int i) { held_[side][i] = row[side][i]; });
  }

 private:
  template <class Body> static __device__ __forceinline__ void each(Body body) {
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i) body(i / kWords, i % kWords);
  }

  static __device__ __forceinline__ uint32_t larger(uint32_t a, uint32_t b) {
    if constexpr (sizeof(T) == 4)
      return __float_as_uint(max_keeping_nan(__uint_as_float(a), __uint_as_float(b)));
    else
      return max_of_pairs<T>(a, b);
  }

  __device__ __forceinline__ void store(const OutputStage& out, const Sums& sums, int x,
                                        int pixel) {
    each([&](int side, int i) {
      if (unsigned(x + side) >= out.extents[2].value()) held_[side][i] = kLowest;
    });
#pragma unroll
    for (int chunk = 0; chunk < Sums::kChunks; ++chunk) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t left = held_[0][chunk * 4 + i];
        words[i] = larger(larger(left, held_[1][chunk * 4 + i]), __shfl_down_sync(~0u, left, 4));
      }
      const int filter = sums.first_filter + chunk * Sums::kChunk;
      if (pixel >= 0 && filter < sums.end_filter)
        *reinterpret_cast<uint4*>(out.output_at<T>(pixel, filter)) = {words[0], words[1], words[2],
                                                                      words[3]};
    }
  }

  uint32_t held_[2][kWords];
};

// Registers decide this.
constexpr int blocks_per_sm(int size, int height, int columns) {
  return height > 3 ? (size == 4 ? 2 : 3) : columns > 32 ? 4 : 5;
}

template <class T, int kHeight, int kStride, int kSlots, int kColumns, bool kPools>
__global__ __launch_bounds__(kThreads,
                             blocks_per_sm(sizeof(T), kHeight,
                                           kColumns)) void conv(const __grid_constant__ Params p) {
  using Rows = Window<T, kHeight, kStride, kSlots>;
  constexpr int kKept = kHeight - kStride;
  __shared__ __align__(1024) char tiles[Rows::kProducts * kColumns * 32];
  release_next_kernel();
  if (!p.constant_weights) wait_for_inputs();
  Rows::template arrange_weights<kColumns>(p, tiles);
  cutlass::arch::fence_view_async_shared();
  __syncthreads();
  wait_for_inputs();

  const uint64_t weights = tile_descriptor(32) | cute::cast_smem_ptr_to_uint(tiles) / 16;
  const int group = threadIdx.x % 32 / 4;
#pragma unroll 1
  for (int first = blockIdx.x * 4; first < p.items; first += gridDim.x * 4) {
    // wgmma needs all four warps, so one without an item repeats the last and stores nothing.
    const int item = first + threadIdx.x / 32;
    int sample = min(item, p.items - 1);
    const int strip = p.strips.peel(sample), first_row = p.bands.peel(sample) * p.band_rows;
    const int stored_x = strip * (kPools ? kPooledColumns : 16) + group;
    const int x = kPools ? 2 * stored_x - p.pool_left : stored_x;
    const int first_y = kPools ? 2 * first_row - p.pool_top : first_row;
    const auto pixel_at = [&](int row, int column) {
      return item < p.items && row < p.stored_height && column < p.stored_width
                 ? (sample * p.stored_height + row) * p.stored_width + column
                 : -1;
    };

    Rows window(p, sample, x, kPools ? 1 : 8);
    int top = first_y * kStride - p.pad_top;
    typename Rows::template Raw<kStride> raw;
    {
      typename Rows::template Raw<kKept> kept;
      window.load(top, kept);
      window.prefetch(top + kKept, p.steps * kStride);
      window.push(top, kept);
    }
    window.load(top += kKept, raw);

    Pooler<T, kColumns> pooler;
#pragma unroll 1
    for (int step = 0; step < p.steps; ++step) {
      Accumulator<T, 1, kColumns> accumulator;
      accumulator.start(blockIdx.y * kColumns, p.out.filters, p.out.bias);
      window.push(top, raw);
      pin_registers(accumulator.sums), pin_registers(window.operands);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < Rows::kProducts; ++i)
        Wgmma<T, kColumns>::from_registers(accumulator.sums[0], window.operands[i],
                                           weights + i * kColumns * 2);
      cute::warpgroup_commit_batch();
      window.load(top += kStride, raw);
      cute::warpgroup_wait<0>();
      pin_registers(accumulator.sums), pin_registers(window.operands);
      if constexpr (kPools) {
        pooler.add(p.out, accumulator, step, first_y + step, x,
                   group < kPooledColumns ? pixel_at(first_row + step / 2 - 1, stored_x) : -1);
      } else {
        accumulator.pixels[0] = pixel_at(first_y + step, x);
        accumulator.pixels[1] = pixel_at(first_y + step, x + 8);
        accumulator.template store<16>(p.out);
      }
    }
  }
}

}  // namespace onnxfuse::sm90_image
