// One warp's strip of an image network's first layer: its operands in registers, and its pool. Both
// are in the layout that mma.sync and wgmma share.
#pragma once

#include "kernels/device/mma.cuh"
#include "kernels/epilogue/accumulator.cuh"
#include "kernels/stem/image_params.hpp"

namespace onnxfuse::image {

// A filter's row has up to 4 * kSlots elements, channel by channel. Lane q of a quad holds elements
// q, q + 4 and so on, in kWords registers, for each of its two pixels.
template <class T, int kHeight, int kStride, int kSlots, bool kConverts = false> class Window {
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
      int column = (x + i % 2 * distance) * p.stride_x + tap * p.dilation_x - p.pad_left;
      if (repeats_pixels()) column = stem::folded(column, p.width, p.pad_mode);
      offsets_[i / 2][i % 2] = min(channel, p.channels - 1) * p.channel_stride +
                               min(max(column, 0), p.width - 1) * p.pixel_stride;
      if (channel < p.channels && unsigned(column) < p.width)
        masks_[i / 2 / kPerWord][i % 2] |= kPerWord == 1 ? ~0u : 0xffffu << i / 2 % 2 * 16;
    }
  }

  // The scales and shifts of each lane's pairs of elements, for which registers are short. The
  // first warp writes them.
  static __device__ __forceinline__ void keep_affine(const Params& p) {
    int channel = threadIdx.x / 8 * 8 + threadIdx.x % 2 * 4 + threadIdx.x % 8 / 2;
    p.kernel_width.peel(channel), channel = min(channel, p.channels - 1);
    reinterpret_cast<float2*>(affine())[threadIdx.x] = {p.input_scale ? p.input_scale[channel] : 1,
                                                        p.input_shift ? p.input_shift[channel] : 0};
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
                                                    index * (p_.float_input ? 4
                                                             : has_bytes()  ? 1
                                                                            : 2)));
    }
  }

  template <int kRows> __device__ __forceinline__ void load(int top, Raw<kRows>& raw) const {
    if (sizeof(T) == 4 || p_.float_input)
      load_as<uint32_t>(top, raw);
    else if (has_bytes())
      load_as<uint8_t>(top, raw);
    else
      load_as<uint16_t>(top, raw);
  }

  // Moves the window down by the rows that load() read from `top`.
  template <int kRows> __device__ __forceinline__ void push(int top, const Raw<kRows>& raw) {
#pragma unroll
    for (int i = 0; i < (kHeight - kRows) * kWords * 2; ++i) at(i) = at(i + kRows * kWords * 2);
    if constexpr (sizeof(T) == 4)
      append(top, raw, [](uint32_t x, uint32_t, int) { return round_to_tf32(__uint_as_float(x)); });
    else if constexpr (kConverts)
      convert(top, raw);
    else if (p_.float_input)
      append(top, raw, [](uint32_t x, uint32_t y, int) {
        return pack_pair<T>(__uint_as_float(x), __uint_as_float(y));
      });
    else
      append(top, raw, [](uint32_t x, uint32_t y, int) { return __byte_perm(x, y, 0x5410); });
  }

 private:
  __device__ __forceinline__ uint32_t& at(int i) { return operands[i / 4][i % 4]; }

  __device__ __forceinline__ bool repeats_pixels() const {
    return takes_pad_modes(kStride) && p_.pad_mode != PadMode::kZeros;
  }

  static __device__ __forceinline__ float4* affine() {
    __shared__ float4 pairs[16];
    return pairs;
  }

  __device__ __forceinline__ bool has_bytes() const { return kConverts && p_.byte_input; }

  template <int kRows> __device__ __forceinline__ void convert(int top, const Raw<kRows>& raw) {
    const auto with = [&](auto value_of) {
      append(top, raw, [&](uint32_t x, uint32_t y, int slot) {
        const float4 both = affine()[slot / 2 * 4 + threadIdx.x % 4];
        return pack_clamped_pair<T>(p_.input_clamp, fmaf(value_of(x), both.x, both.y),
                                    fmaf(value_of(y), both.z, both.w));
      });
    };
    if (p_.float_input)
      with([](uint32_t x) { return __uint_as_float(x); });
    else if (p_.byte_input)
      with([](uint32_t x) { return float(int(x)); });
    else
      with([](uint32_t x) { return unpack_pair<T>(x).x; });
  }

  template <class Bits, int kRows>
  __device__ __forceinline__ void load_as(int top, Raw<kRows>& raw) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int y =
          stem::folded(top + r, p_.height, repeats_pixels() ? p_.pad_mode : PadMode::kEdge);
      const unsigned row = image_ + y * p_.row_stride;
#pragma unroll
      for (int i = 0; i < 2 * kSlots; ++i)
        raw[r][i / 2][i % 2] = static_cast<const Bits*>(p_.input)[row + offsets_[i / 2][i % 2]];
    }
  }

  template <int kRows, class Pack>
  __device__ __forceinline__ void append(int top, const Raw<kRows>& raw, Pack pack) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const uint32_t inside = opaque(repeats_pixels() || unsigned(top + r) < p_.height ? ~0u : 0);
#pragma unroll
      for (int i = 0; i < 2 * kWords; ++i) {
        const int slot = i / 2 * kPerWord;
        at((kHeight - kRows + r) * kWords * 2 + i) =
            pack(raw[r][slot][i % 2], raw[r][min(slot + 1, kSlots - 1)][i % 2], slot) &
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
  static constexpr uint32_t kLowest = Traits<T>::kLowestWord;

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

}  // namespace onnxfuse::image
