// One warp's part of a depthwise tile on tensor cores: eight channels of 16 columns by kRows rows.
//
// Eight channels of one tap form an 8x8 block-diagonal matrix, and two taps make one product. The
// warp keeps its weights in registers, and uses each input row for all the outputs that it feeds.
// Sum 4y + 2s + e is output row y, this lane's column of strip s, and the lane's filter e.
#pragma once

#include "kernels/depthwise/tiling.hpp"
#include "kernels/device/mma.cuh"
#include "kernels/epilogue/general.cuh"

namespace onnxfuse::depthwise {

struct Origin {
  int x, y, sample;
  int index;  // among the sample's tiles

  __device__ __forceinline__ Origin(const Tiling& p, int tile, int rows) {
    if (p.backwards) tile = p.tiles - 1 - tile;
    const int column = p.tiles_x.peel(tile), row = p.tiles_y.peel(tile);
    x = column * (16 >> p.stacked), y = row * rows, sample = tile << p.stacked;
    index = row * p.tiles_x.value() + column;
  }

  // Neighbouring tiles interleave. kExpanded never calls this.
  __device__ __forceinline__ Origin dilated(const Tiling& p, int rows) const {
    Origin origin = *this;
    if (const int dilation = p.dilation.value(); dilation > 1) {
      int column = x >> (4 - p.stacked), row = y / rows;
      origin.x = p.dilation.peel(column), origin.y = p.dilation.peel(row);
      origin.x += column * dilation * (16 >> p.stacked), origin.y += row * dilation * rows;
    }
    return origin;
  }
};

// This lane's part of each tap's matrix: input channels 2q and 2q + 1 to filter g, for lane 4g + q.
// Whatever the multiplier, a warp's eight filters read within one aligned run of eight channels.
template <int kTaps>
__device__ __forceinline__ void load_weights(const Tiling& p, int first_channel,
                                             const uint16_t* first_filter, uint32_t (&to)[kTaps]) {
  const int filter = threadIdx.x % 32 / 4, channel = threadIdx.x % 4 * 2, group = p.group_channels;
  const int own = p.multiplier.divide(first_channel + filter) % 8;  // an input channel of its group
  const bool used = first_channel < p.out.filters && (own ^ channel) < max(group, 2);
  const uint16_t* const from = first_filter + filter * kTaps * group;
  if (group == 1) {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) to[tap] = used ? uint32_t(from[tap]) << own % 2 * 16 : 0;
  } else {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap)
      to[tap] =
          used ? *reinterpret_cast<const uint32_t*>(from + tap * group + (channel & (group - 1)))
               : 0;
  }
}

// The top left input pixel of output column `column` (0 to 15), counted through the tile's input.
__device__ __forceinline__ int corner_of(int column, int stride, bool stacked, int box_pixels) {
  return column / 8 * (stacked ? box_pixels / 2 : 8 * stride) + column % 8 * stride;
}

// `input_at(y, x)` is the address of this warp's channels, that far from the corner of column
// lane % 16. The upper half of the warp must be one pixel further right. Bytes have twice the
// channels, and so two sets of weights and of each row's sums.
template <class T, int kSize, int kStride, int kRows, bool kRelu = false, int kSets = 2 / sizeof(T),
          class InputAt>
__device__ __forceinline__ void multiply(InputAt input_at,
                                         const uint32_t (&weights)[kSets * kSize * kSize],
                                         SumOf<T> (&sums)[4 * kSets * kRows]) {
#pragma unroll
  for (int y = 0; y < (kRows - 1) * kStride + kSize; ++y) {
#pragma unroll
    for (int s = 0; s < kSize; s += 2) {
      const char* from = input_at(y, s);
      uint32_t two_taps[4], one_tap[2];
      const auto read = [&](auto& to) {
        load_matrices(from, to);
        if constexpr (kRelu)
          for (uint32_t& word : to) word = relu_of_pair<T>(word);
      };
      if (s + 1 < kSize)
        read(two_taps);
      else
        read(one_tap);
#pragma unroll
      for (int i = 0; i < kSets * kRows; ++i) {
        const int r = y - i / kSets * kStride, tap = (i % kSets * kSize + r) * kSize + s;
        if (r < 0 || r >= kSize) continue;
        if (s + 1 < kSize)
          mma<T>(sums + 4 * i, two_taps, weights[tap], weights[tap + 1]);
        else
          mma<T>(sums + 4 * i, one_tap, weights[tap]);
      }
    }
  }
}

// With 16 channels in a group, a tap is a whole product, and takes two registers.
template <int kWords>
__device__ __forceinline__ void load_wide_weights(const Tiling& p, int first_channel,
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

// The zeros of the block-diagonal matrix would spread one channel's infinity or NaN to the seven
// beside it. A thread that sees such a sum computes all of its own again, without them.
// `pixel_at(i)` is the address of this warp's channels of the input's pixel i.
template <class T, int kSize, int kStride, bool kRelu = false, int kCount, class PixelAt>
__device__ __forceinline__ void repair(const Tiling& p, PixelAt pixel_at, int filter,
                                       float (&sums)[kCount]) {
  float probes[2] = {};
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) probes[i % 2] = fmaf(sums[2 * i], 0, probes[i % 2]);
  if (probes[0] == probes[1]) [[likely]]
    return;
  const int group = p.group_channels;
  filter = opaque(filter);
#pragma unroll 1
  for (int i = 0; i < kCount; ++i) {
    const int own = filter + i % 2, first = p.multiplier.divide(own) % 8 & ~(group - 1);
    const int corner =
        corner_of(opaque(threadIdx.x) % 32 / 4 + i / 2 % 2 * 8, kStride, p.stacked, p.box_pixels);
    const T* weights = static_cast<const T*>(p.weights) + own * kSize * kSize * group;
    float sum = bias_of(p.out, own);
#pragma unroll 1
    for (int tap = 0; tap < kSize * kSize; ++tap) {
      const int pixel = corner + (i / 4 * kStride + tap / kSize) * p.box_width + tap % kSize;
      const T* inputs = reinterpret_cast<const T*>(pixel_at(pixel));
#pragma unroll 1
      for (int c = 0; c < group; ++c) {
        const float x = float(inputs[first + c]);
        sum += (kRelu && x < 0 ? 0 : x) * float(*weights++);
      }
    }
#pragma unroll
    for (int j = 0; j < kCount; ++j) sums[j] = j == i ? sum : sums[j];
  }
}

// A lane's weights and biases, and the products of one tile with them.
template <class T, Form kForm, int kSize, int kStride, int kRows> class Filter {
  static constexpr bool kWide = kForm == Form::kWide, kRelu = kForm == Form::kRectified;

 public:
  __device__ __forceinline__ Filter(const Tiling& p, int first_channel)
      : filter_(first_channel + threadIdx.x % 4 * 2) {
    if constexpr (kWide)
      load_wide_weights(p, first_channel, weights_);
    else
      load_weights(p, first_channel,
                   static_cast<const uint16_t*>(p.weights) +
                       first_channel * kSize * kSize * p.group_channels,
                   weights_);
    bias_[0] = bias_of(p.out, filter_), bias_[1] = bias_of(p.out, filter_ + 1);
  }

  // Sets the sums. `input_at` is as in multiply(), and `pixel_at` as in repair().
  template <class InputAt, class PixelAt>
  __device__ __forceinline__ void apply(const Tiling& p, InputAt input_at, PixelAt pixel_at,
                                        float (&sums)[4 * kRows]) const {
#pragma unroll
    for (int i = 0; i < 4 * kRows; ++i) sums[i] = bias_[i % 2];
    if constexpr (kWide) {
      multiply_wide<T, kSize, kStride, kRows>(input_at, weights_, sums);
    } else {
      multiply<T, kSize, kStride, kRows, kRelu>(input_at, weights_, sums);
      repair<T, kSize, kStride, kRelu>(p, pixel_at, filter_, sums);
      __syncwarp();
    }
  }

 private:
  int filter_;
  uint32_t weights_[kSize * kSize * (kWide ? 2 : 1)];
  float bias_[2];
};

// A block's channels and tiles, where no expansion comes first.
struct Slab {
  int first_filter, first_tile, end_tile;
  int first_input;  // the input's slab starts with the channels of the first filters, and is as
                    // wide as the output's

  __device__ __forceinline__ explicit Slab(const Tiling& p, int element_bytes = 2)
      : first_tile(blockIdx.x) {
    first_filter = p.slabs.peel(first_tile) * p.row_bytes / element_bytes;
    first_input = p.multiplier.divide(first_filter) & ~7;
    if (p.run) first_tile *= p.run;
    end_tile = p.run ? min(first_tile + p.run, p.tiles) : p.tiles;
  }
};

// Where column x lies in a row of kWidth. With kSplit the even columns come before the odd ones, so
// that those a stride of 2 apart are in different banks.
template <int kWidth, bool kSplit> __device__ __forceinline__ int place_of(int x) {
  return kSplit ? (x >> 1) + (x & 1) * ceil_div(kWidth, 2) : x;
}

// An expansion's plane is one warp's channels of the tile's input. Its padding is zero, not the
// expansion of zero. What lies past the padding feeds no result.
template <int kWidth, int kHeight, int kSamples, bool kSplit = false>
__device__ __forceinline__ void clear_padding(const Borders& e, char* plane, int left, int top) {
  const int lane = opaque(threadIdx.x) % 32;
  // Clears the lines, `step` pixels apart, that lie outside the image on one axis.
  const auto clear = [&]<int kLines, int kStep, int kLength, int kStride>(int origin, int size,
                                                                          int padded_size) {
    const int before = min(-origin, kLines), after = min(padded_size - origin, kLines);
    if (before <= 0 && after <= size - origin) return;
#pragma unroll
    for (int i = lane; i < lane + kSamples * kLength; i += 32) {
      const int first = i < kLength ? i * kStride : (i - kLength) * kStride + kWidth * kHeight;
      uint4* const pixels = reinterpret_cast<uint4*>(plane) + first;
#pragma unroll 1
      for (int line = before > 0 ? 0 : max(size - origin, 0); line < max(before, after); ++line) {
        if (i < kSamples * kLength)
          pixels[place_of < kWidth, kSplit && kStep == 1 > (line)*kStep] = {};
        if (line + 1 == before) line = max(line, size - origin - 1);
      }
    }
  };
  clear.template operator()<kWidth, 1, kHeight, kWidth>(left, e.width, e.padded_width);
  clear.template operator()<kHeight, kWidth, kWidth, 1>(top, e.height, e.padded_height);
  __syncwarp();
}

// The tile's part of the spatial mean, for the filter lane / 8 % 2 and the strip lane / 16.
template <int kRows>
__device__ __forceinline__ float add_up(const Tiling& p, const Origin& origin,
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
  return p.stacked ? sum : sum + __shfl_xor_sync(~0u, sum, 16);
}

// The tiles are added up later, in a fixed order. Call this after any fence on the results,
// which would wait for the store.
__device__ __forceinline__ void write_total(const Tiling& p, const Origin& origin, int filter,
                                            float sum) {
  const int lane = threadIdx.x % 32, sample = origin.sample + lane / 16;
  if (lane & (p.stacked ? 4 : 20) || sample >= p.batch) return;
  const int64_t tile = sample * p.tiles_x.value() * p.tiles_y.value() + origin.index;
  p.sums[tile * p.out.filters + filter + lane / 8 % 2] = sum;
}

// The whole epilogue where it is a common one with no residual. Returns add_up() of the results if
// they are wanted, and there a clamp cannot wait for the rounding.
template <class T, int kRows, Repertoire kKnows = knows::kAll>
__device__ __forceinline__ float finish_common(const Tiling& p, const Origin& origin,
                                               float (&sums)[4 * kRows],
                                               uint32_t (&words)[2 * kRows]) {
  common::activate<T, kKnows>(p.out.common, sums);
  if (p.sums) common::clamp(p.out.common, sums);
  common::round<T>(p.out.common, sums, words);
  return p.sums ? add_up<kRows>(p, origin, sums) : 0;
}

template <class T, int kRows>
__device__ __forceinline__ void finish_general(const Tiling& p, const Origin& origin, int filter,
                                               float (&sums)[4 * kRows],
                                               uint32_t (&words)[2 * kRows]) {
  const int lane = threadIdx.x % 32;
  const int width = p.out.extents[2].value(), height = p.out.extents[1].value();
  finish_runs<T, 2>(p.out, sums, filter, [&](auto visit) {
    const int top = opaque(origin.y), step = opaque(p.dilation.value());
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      const int strip = i % 2, sample = origin.sample + strip * p.stacked;
      const int y = top + i / 2 * step;
      const int x = origin.x + (lane / 4 + (p.stacked ? 0 : strip * 8)) * step;
      if (sample < p.batch && y < height && x < width) visit(i, (sample * height + y) * width + x);
    }
  });
#pragma unroll
  for (int i = 0; i < 2 * kRows; ++i) words[i] = pack_pair<T>(sums[2 * i], sums[2 * i + 1]);
}

}  // namespace onnxfuse::depthwise
