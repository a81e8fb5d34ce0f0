// Where a mobile block's tile lies, and the copies of its input and its weights to shared memory.
#pragma once

#include "kernels/depthwise/mobile/params.hpp"
#include "kernels/device/address.cuh"
#include "kernels/device/launch.cuh"
#include "kernels/epilogue/accumulator.cuh"

namespace onnxfuse::mobile {

struct Origin {
  int x, y, sample;  // in the output; x counts through the strip

  __device__ __forceinline__ Origin(const Strips& s, int tile, int rows) {
    if (s.backwards) tile = s.tiles - 1 - tile;
    x = s.tiles_x.peel(tile) * s.advance, y = s.tiles_y.peel(tile) * rows;
    sample = tile * s.samples;
  }

  // The pixel at the top of the image in a column of the tile, or -1 if the column has none.
  template <int kStride>
  __device__ __forceinline__ int input_column(const Strips& s, int column) const {
    column += x * kStride;
    const int at = s.period.peel(column) - s.pad_left;
    return pixel_of(s, column, at, s.height, s.width);
  }

  __device__ __forceinline__ int output_column(const Strips& s, int column) const {
    int place = x + column;
    const int at = s.output_period.peel(place);
    return column < s.advance ? pixel_of(s, place, at, s.output_height, s.output_width) : -1;
  }

 private:
  __device__ __forceinline__ int pixel_of(const Strips& s, int place, int at, int height,
                                          int width) const {
    const bool exists = unsigned(at) < width && place < s.samples && sample + place < s.batch;
    return exists ? (sample + place) * height * width + at : -1;
  }
};

// A row of the input is kStride lines. Their order gives lane 4g + q of a product the 2 * kStride
// neighbouring columns from 2 * kStride * g on. If it `waits`, the addresses are ready before the
// wait for the kernel ahead.
template <int kSize, int kStride, int kRows>
__device__ __forceinline__ void fetch_input(const Params& p, const Origin& origin,
                                            int first_channel, char* stage, bool waits) {
  const Strips& s = p.strips;
  const int top = origin.y * kStride - s.pad_top;
  const auto column_at = [&](int column) {
    const int plane = p.planes.peel(column), channel = first_channel + plane * 8;
    const int pixel = origin.input_column<kStride>(s, column);
    const unsigned height = opaque(pixel >= 0 && channel < p.input_channels ? s.height : 0);
    const int place = column % kStride * 16 + column / kStride % 2 * 8 + column / (2 * kStride);
    char* const to = stage + opaque(plane * plane_bytes(kRows, kSize, kStride) + place * 16);
    const char* from = static_cast<const char*>(p.input) + top * p.row_step +
                       2 * (int64_t{pixel} * p.input_pitch + channel);
    from = opaque_address(from);
    if (waits) wait_for_inputs();
    return [=, &p](int y) mutable {
      const Copy copy{to + y * kStride * kLineBytes, from, unsigned(top + y) < height};
      from += p.row_step;
      return copy;
    };
  };
  // The last warps are the least likely to have jobs.
  copy_columns<reach(kRows, kSize, kStride), 1>(
      (blockDim.x - 1 - threadIdx.x) ^ 31, 16 * kStride * p.planes.value(), blockDim.x, column_at);
}

// The part of a matrix that starts at `corner`, with zeros past its `size`. Both are as (column,
// row). Row i in shared memory is the part's row `row_for(i)`.
template <class RowFor>
__device__ __forceinline__ void fetch_matrix(const Layer& layer, char* memory, int rows,
                                             int2 corner, int2 size, RowFor row_for) {
  copy_each<4>(threadIdx.x, rows * layer.pieces.value(), blockDim.x, [&](int i) {
    const int piece = layer.pieces.peel(i);
    const int row = corner.y + row_for(i), column = corner.x + piece * 8;
    return Copy{memory + layer.weights_offset + i * layer.pitch + piece * 16,
                static_cast<const uint16_t*>(layer.weights) + row * size.x + column,
                row < size.y && column < size.x};
  });
}

// The projection's filters are reordered, so that a lane gets neighbouring ones.
template <class T> __device__ __forceinline__ int filter_in(unsigned column) {
  return column / kGroup * kGroup + Accumulator<T, 1, kGroup>::filter_in(column % kGroup);
}

template <class T>
__device__ __forceinline__ void fetch_projection(const Params& p, char* memory, int first_channel) {
  fetch_matrix(p.project, memory, p.groups * kGroup, {first_channel, 0},
               {p.channels, p.out.filters}, [](int i) { return filter_in<T>(i); });
}

// The order of a row's taps, two to a product. The first two need no moves between registers.
template <int kSize, int kStride> constexpr int tap_at(int i) {
  return kStride == 1 ? 2 * i % kSize : i;
}
// Where tap_at(i) of a row lies among a channel's words: the pairs, and then each row's last.
template <int kSize> constexpr int word_for(int row, int i) {
  return i < kSize - 1 ? row * (kSize - 1) + i : kSize * (kSize - 1) + row;
}

// The filter's taps, and every layer's biases. A tap's word has the weight in the half that the
// channel has in its pair, and a chunk of zeros follows the slice. Each pair of biases is there
// twice, as a product's first sums. Only the first slice has the projection's.
template <class T, int kSize, int kStride>
__device__ __forceinline__ void fetch_vectors(const Params& p, char* memory, int first_channel) {
#pragma unroll 1
  for (int i = threadIdx.x; i < max(p.slice + kChunk, p.groups * kGroup); i += blockDim.x) {
    const int channel = first_channel + i, filter = filter_in<T>(i);
    const bool exists = i < p.slice && channel < p.channels;
    const auto* from = static_cast<const uint16_t*>(p.filter.weights) + channel * kSize * kSize;
    const float biases[3] = {exists && p.expand.bias ? p.expand.bias[channel] : 0,
                             exists && p.filter.bias ? p.filter.bias[channel] : 0,
                             first_channel == 0 ? bias_of(p.out, filter) : 0};
    Vector<uint32_t, taps_bytes(kSize) / 4> taps{};
    if (exists) {
#pragma unroll
      for (int tap = 0; tap < kSize * kSize; ++tap) {
        const int row = tap / kSize, x = tap_at<kSize, kStride>(tap % kSize);
        taps.words[word_for<kSize>(row, tap % kSize)] = uint32_t(from[row * kSize + x])
                                                        << i % 2 * 16;
      }
    }
    if (i < p.slice + kChunk)
      taps.store(reinterpret_cast<uint32_t*>(memory + p.filter.weights_offset + i * sizeof(taps)));
    const auto store = [&](const Layer& layer, float bias) {
      float* const to = reinterpret_cast<float*>(memory + layer.bias_offset) + i + (i & ~1);
      to[0] = to[2] = bias;
    };
    if (i < p.slice) store(p.expand, biases[0]), store(p.filter, biases[1]);
    if (i < p.groups * kGroup) store(p.project, biases[2]);
  }
}

// The sums that eight columns from `first` on start with.
__device__ __forceinline__ Vector<float, 4> first_sums(const Layer& layer, const char* memory,
                                                       int first, unsigned lane) {
  return Vector<float, 4>::load(reinterpret_cast<const float*>(memory + layer.bias_offset) +
                                2 * first + lane % 4 * 4);
}

}  // namespace onnxfuse::mobile
