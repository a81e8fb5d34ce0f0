// A 7x7 stem of stride 2 with its max pool, where wgmma reads the windows from the image's own
// rows.
//
// A block walks down a strip of kStrip output columns, which are the columns of the product. Its
// rows are 64 filters, which stay in registers. A pair of pixels takes 16 bytes of shared memory,
// so neighbouring windows lie as far apart as the rows of a tile that is not swizzled.
#pragma once

#include "kernels/device/sm90/wgmma.cuh"
#include "kernels/stem/image.cuh"

// It needs the header of the usual widths first.
#include <cute/arch/mma_sm90_gmma_ext.hpp>

namespace onnxfuse {

ONNXFUSE_WGMMA_PAIR_ATOMS(112)

}  // namespace onnxfuse

namespace onnxfuse::image::pooled {

inline constexpr int kSize = 7, kFilters = 64, kChannels = 3;
inline constexpr int kLiveSteps = 4, kRingSteps = kLiveSteps + 1;  // a step is two input rows

template <int kStrip> struct Memory {
  static constexpr int kPairs = kStrip + kSize / 2;
  // The last tap reads the pairs without their second pixel, which a zero weight would not hide if
  // it were infinite.
  struct Row {
    uint4 pairs[kPairs], firsts[kPairs];
  };
  union {
    Row ring[kRingSteps][2];
    uint16_t weights[kFilters * kSize * kSize * kChannels];
  };
  uint4 results[kStrip / 2][10];  // two spare, against bank conflicts
  float2 affine[kChannels];
};

// Product 2r + h is of the taps from 4h on, in the filter's row r. Lane 4g + q of warp w has the
// filters 16w + 2g and the next.
using Weights = uint32_t[2 * kSize][4];

__device__ __forceinline__ void load_weights(const Params& p, uint16_t* staged, Weights& to) {
  const int length = kSize * kSize * p.channels, first = blockIdx.y * kFilters;
  const auto* const from =
      reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(p.weights) + first * length);
  for (int i = threadIdx.x; i < kFilters * length / 8; i += kThreads)
    copy_or_clear_common(staged + 8 * i, from + i, 8 * i < (p.out.filters - first) * length);
  finish_copies();
  const int second = threadIdx.x / 2 % 2, channel = threadIdx.x % 2 * 2;
  const uint16_t* const own = staged + threadIdx.x / 4 * 2 * length + second * p.channels + channel;
#pragma unroll
  for (int i = 0; i < 8 * kSize; ++i) {
    const int tap = i % 8 / 2 * 2;
    const uint16_t* const at = own + i % 2 * length + (i / 8 * kSize + tap) * p.channels;
    const int count = tap + second < kSize ? p.channels - channel : 0;
    to[i / 4][i % 4] = (count > 0 ? at[0] : 0) | (count > 1 ? at[1] << 16 : 0);
  }
  __syncthreads();
}

// One thread's pair of pixels in each row of a strip.
template <class T, int kStrip> class Feed {
 public:
  using Raw = uint32_t[2][2][kChannels];  // by row and pixel

  __device__ __forceinline__ Feed(const Params& p, int sample, int left) : p_(p) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int x = left + 2 * min(int(threadIdx.x), Memory<kStrip>::kPairs - 1) + i;
      exists_[i] = unsigned(x) < p.width;
      offsets_[i] = sample * p.sample_stride + min(max(x, 0), p.width - 1) * p.pixel_stride;
    }
  }

  template <int kSteps> __device__ __forceinline__ void load(int top, Raw (&raw)[kSteps]) const {
    if (p_.float_input)
      load_as<uint32_t>(top, raw);
    else if (p_.byte_input)
      load_as<uint8_t>(top, raw);
    else
      load_as<uint16_t>(top, raw);
  }

  __device__ __forceinline__ void store(int top, const Raw& raw, Memory<kStrip>& memory,
                                        int slot) const {
    float values[4 * kChannels];
    const auto convert = [&](auto value_of) {
#pragma unroll
      for (int i = 0; i < 4 * kChannels; ++i)
        values[i] = value_of(raw[i / kChannels / 2][i / kChannels % 2][i % kChannels]);
    };
    if (p_.float_input)
      convert([](uint32_t x) { return __uint_as_float(x); });
    else if (p_.byte_input)
      convert([](uint32_t x) { return float(int(x)); });
    else
      convert([](uint32_t x) { return unpack_pair<T>(x).x; });
    if (p_.has_prologue) {
#pragma unroll
      for (int i = 0; i < 4 * kChannels; ++i) {
        const float2 line = memory.affine[i % kChannels];
        values[i] = p_.input_clamp(fmaf(values[i], line.x, line.y));
      }
    }
    const uint32_t masks[2] = {p_.channels > 1 ? ~0u : 0xffffu, p_.channels > 2 ? 0xffffu : 0};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* const pixel = values + (2 * row + i / 2) * kChannels;
        const uint32_t pair = i % 2 ? pack_pair<T>(pixel[2], 0) : pack_pair<T>(pixel[0], pixel[1]);
        words[i] = exists_[i / 2] && unsigned(top + row) < p_.height ? pair & masks[i % 2] : 0;
      }
      if (threadIdx.x >= Memory<kStrip>::kPairs) continue;
      memory.ring[slot][row].pairs[threadIdx.x] = {words[0], words[1], words[2], words[3]};
      memory.ring[slot][row].firsts[threadIdx.x] = {words[0], words[1], 0, 0};
    }
  }

 private:
  template <class Bits, int kSteps>
  __device__ __forceinline__ void load_as(int top, Raw (&raw)[kSteps]) const {
#pragma unroll
    for (int i = 0; i < 2 * kSteps * kChannels; ++i) {
      const int row = i / kChannels, channel = i % kChannels;
      const unsigned line = min(max(top + row, 0), p_.height - 1) * p_.row_stride +
                            min(channel, p_.channels - 1) * p_.channel_stride;
      for (const int pixel : {0, 1})
        raw[row / 2][row % 2][pixel][channel] =
            static_cast<const Bits*>(p_.input)[line + offsets_[pixel]];
    }
  }

  const Params& p_;
  unsigned offsets_[2];
  bool exists_[2];
};

// Starts the products of one output row, whose first input rows are in `slot`.
template <class T, int kStrip>
__device__ __forceinline__ void multiply(const Memory<kStrip>& memory, int slot, Weights& weights,
                                         float (&sums)[1][kStrip / 2]) {
  constexpr int kPairs = Memory<kStrip>::kPairs;
  constexpr uint64_t kRuns = uint64_t{8} << 32;  // eight windows, in units of 16 bytes
  const uint32_t ring = shared_address(memory.ring) / 16;
  cute::warpgroup_arrive();
#pragma unroll
  for (int row = 0; row < kSize; ++row) {
    const uint32_t start = ring + (2 * slot + row % 2) * 2 * kPairs;
    // Bits 16 on hold the way from a product's first 16 bytes to its second.
    Wgmma<T, kStrip>::from_registers(sums[0], weights[2 * row], kRuns | (start + (1 << 16)),
                                     row > 0);
    Wgmma<T, kStrip>::from_registers(sums[0], weights[2 * row + 1],
                                     kRuns | (start + 2 + ((kPairs + 1) << 16)));
    if (row % 2 && ++slot == kRingSteps) slot = 0;
  }
  cute::warpgroup_commit_batch();
}

// Rounds a row, and pools each even column with its neighbours. Lane 4g + q gets the results q,
// q + 4 and so on. The columns from `width` on are padding, as is the one before the first.
template <class T, int kWords>
__device__ __forceinline__ void pool_across(const float (&sums)[4 * kWords], float2 bias, int width,
                                            uint32_t (&row)[kWords]) {
  constexpr uint32_t kLowest = Traits<T>::kLowestWord;
  const int quad = threadIdx.x % 4;
  uint32_t columns[2 * kWords];
#pragma unroll
  for (int i = 0; i < 2 * kWords; ++i)
    columns[i] =
        pack_pair<T>(sums[i / 2 * 4 + i % 2] + bias.x, sums[i / 2 * 4 + i % 2 + 2] + bias.y);
  if (__any_sync(~0u, width < 8 * kWords)) {
    const int end = opaque(width) - 2 * quad;
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i)
      if (i / 2 * 8 + i % 2 >= end) columns[i] = kLowest;
  }
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    const uint32_t given = quad < 3 ? columns[2 * i + 1] : i ? columns[2 * i - 1] : kLowest;
    const uint32_t before = __shfl_sync(~0u, given, (quad + 3) % 4, 4);
    row[i] = max_of_pairs<T>(max_of_pairs<T>(columns[2 * i], columns[2 * i + 1]), before);
  }
}

// `first` is the strip's first pooled column, which only the first strip has whole.
template <class T, int kStrip>
__device__ __forceinline__ void store_row(const Params& p, Memory<kStrip>& memory, int line,
                                          int first, const uint32_t (&row)[kStrip / 8]) {
  const Clamp& clamp = p.out.common.last;
#pragma unroll
  for (int i = 0; i < kStrip / 8; ++i)
    reinterpret_cast<uint32_t*>(memory.results[4 * i + threadIdx.x % 4])[threadIdx.x / 4] =
        min_of_pairs<T>(max_of_pairs<T>(row[i], pack_pair<T>(clamp.low, clamp.low)),
                        pack_pair<T>(clamp.high, clamp.high));
  __syncthreads();
  const int filter = blockIdx.y * kFilters + threadIdx.x % 8 * 8;
  const int end = filter < p.out.filters ? min(kStrip / 2, p.stored_width - first) : 0;
#pragma unroll 1
  for (int column = threadIdx.x / 8; column < end; column += kThreads / 8) {
    if (column == 0 && first != 0) continue;
    T* const place = output_at<T>(p.out, line * p.stored_width + first + column, filter);
    const uint4 run = memory.results[column][threadIdx.x % 8];
    if (p.byte_output)
      store_bytes(p, place, run);
    else
      *reinterpret_cast<uint4*>(place) = run;
  }
}

template <class T, int kStrip, int kBlocks>
__global__ __launch_bounds__(kThreads, kBlocks) void conv(const __grid_constant__ Params p) {
  using Input = Feed<T, kStrip>;
  __shared__ Memory<kStrip> memory;
  release_next_kernel();
  if (!p.constant_weights) wait_for_inputs();
  if (threadIdx.x < kChannels) {
    const int channel = min(int(threadIdx.x), p.channels - 1);
    memory.affine[threadIdx.x] = {p.input_scale ? p.input_scale[channel] : 1,
                                  p.input_shift ? p.input_shift[channel] : 0};
  }
  const int filter = blockIdx.y * kFilters + threadIdx.x / 4 * 2;
  const float2 bias{bias_of(p.out, filter), bias_of(p.out, filter + 1)};
  Weights weights;
  load_weights(p, memory.weights, weights);
  wait_for_inputs();

#pragma unroll 1
  for (int item = blockIdx.x; item < p.items; item += gridDim.x) {
    int sample = item;
    const int first_column = p.strips.peel(sample) * (kStrip / 2 - 1) - 1 + p.pool_left;
    const int first_row = p.bands.peel(sample) * p.band_rows;
    const int steps = 2 * min(p.band_rows, p.stored_height - first_row) + 1;
    const int x = 2 * first_column + 1 - p.pool_left, y = 2 * first_row - p.pool_top;
    const int top = 2 * y - p.pad_top;

    const Input input(p, sample, 2 * x - p.pad_left);
    typename Input::Raw live[kLiveSteps], next[1];
    input.load(top, live);
#pragma unroll
    for (int i = 0; i < kLiveSteps; ++i) input.store(top + 2 * i, live[i], memory, i);
    cutlass::arch::fence_view_async_shared();
    input.load(top + 2 * kLiveSteps, next);
    __syncthreads();

    uint32_t highest[kStrip / 8];
#pragma unroll 1
    for (int step = 0, slot = 0; step < steps; ++step) {
      float sums[1][kStrip / 2];
      pin_registers(weights);
      multiply<T>(memory, slot, weights, sums);
      const int ahead = top + 2 * (step + kLiveSteps);
      if (step + 1 < steps) input.store(ahead, next[0], memory, slot ? slot - 1 : kRingSteps - 1);
      cutlass::arch::fence_view_async_shared();  // After the loads, it would wait for them.
      if (step + 2 < steps) input.load(ahead + 2, next);
      if (++slot == kRingSteps) slot = 0;
      cute::warpgroup_wait<0>();
      pin_registers(sums), pin_registers(weights);
      __syncthreads();

      uint32_t row[kStrip / 8];
      const bool exists = unsigned(y + step) < p.out.extents[1].value();
      pool_across<T>(sums[0], bias, exists ? p.out.extents[2].value() - x : 0, row);
      if (step > 0) {
#pragma unroll
        for (int i = 0; i < kStrip / 8; ++i) highest[i] = max_of_pairs<T>(highest[i], row[i]);
      }
      if (step % 2) continue;
      if (step > 0)
        store_row<T>(p, memory, sample * p.stored_height + first_row + step / 2 - 1, first_column,
                     highest);
      memcpy(highest, row, sizeof row);
    }
  }
}

template <class T, int kStrip> void add_kernel(KernelTable& table) {
  constexpr int kBlocks = 3;
  for (const bool converts : {false, true})
    if (!converts || std::is_same_v<T, __half>)
      add_variant(table, {Family::kSm90, kDataTypeOf<T>, kSize, 2, 6, kFilters, true, converts,
                          kBlocks, conv<T, kStrip, kBlocks>, kStrip});
}

}  // namespace onnxfuse::image::pooled
