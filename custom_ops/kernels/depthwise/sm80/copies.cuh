// Moves a depthwise tile between global and shared memory. A thread takes 16 bytes of one column,
// and walks down it.
#pragma once

#include "kernels/depthwise/sm80/params.hpp"
#include "kernels/depthwise/tile.cuh"

namespace onnxfuse::sm80_depthwise {

// Starts to copy a tile's input, with zeros outside the image and from `end_channel` on.
// `top_of(second, x, chunk)` is where column x of the first or the second sample starts.
template <int kSize, int kStride, int kRows, class TopOf>
__device__ __forceinline__ void fetch_tile(const Params& p, const Origin& origin, int step,
                                           int first_channel, int end_channel, int line_bytes,
                                           TopOf top_of) {
  const Source& source = p.source;
  const int left = origin.x * kStride - p.pad_left, top = origin.y * kStride - p.pad_top;
#pragma unroll 1
  for (int i = threadIdx.x; i < (p.box_width << p.stacked) * source.chunks.value();
       i += blockDim.x) {
    int column = i;
    const int chunk = source.chunks.peel(column), channel = first_channel + chunk * 8;
    const bool second = column >= p.box_width;
    if (second) column -= p.box_width;
    const int x = left + column * step, sample = origin.sample + second;
    const bool inside = unsigned(x) < p.borders.width && sample < p.batch && channel < end_channel;
    const unsigned height = inside ? p.borders.height : 0;
    const int64_t pixel = int64_t{sample * p.borders.height + top} * p.borders.width + x;
    const char* from = static_cast<const char*>(source.data) + 2 * (pixel * source.pitch + channel);
    char* const to = top_of(second, column, chunk);
#pragma unroll
    for (int y = 0; y < reach(kRows, kSize, kStride); ++y, from += source.row_step)
      copy_or_clear(to + y * line_bytes, from, unsigned(top + y * step) < height);
  }
}

// Puts a warp's results in shared memory. `tops` are this lane's places in the strips' first rows.
template <int kRows>
__device__ __forceinline__ void stage_results(char* const (&tops)[2], int line_bytes,
                                              const uint32_t (&words)[2 * kRows]) {
#pragma unroll
  for (int i = 0; i < 2 * kRows; ++i)
    *reinterpret_cast<uint32_t*>(tops[i % 2] + i / 2 * line_bytes) = words[i];
}

// Stores eight filters of every other row of column `place % 16`, from row `place / 16` on. `top`
// is where that column's results start.
template <class T, int kRows>
__device__ __forceinline__ void store_column(const Params& p, const Origin& origin, int step,
                                             int place, int filter, const char* top,
                                             int line_bytes) {
  const int width = p.out.extents[2].value(), height = p.out.extents[1].value();
  const int row = place / 16, y = origin.y + row * step;
  const int x = origin.x + (place & (15 >> p.stacked)) * step;
  const int sample = origin.sample + (place / 8 & p.stacked);
  if (x >= width || sample >= p.batch || filter >= p.out.filters) return;
  constexpr int kCount = ceil_div(kRows, 2);
  const auto exists = [&](int i) { return 2 * i + 1 < kRows || row == 0; };
  uint4 results[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    if (exists(i)) results[i] = *reinterpret_cast<const uint4*>(top + (row + 2 * i) * line_bytes);
  char* to =
      reinterpret_cast<char*>(output_at<T>(p.out, (sample * height + y) * width + x, filter));
#pragma unroll
  for (int i = 0; i < kCount; ++i, to += 2 * p.output_row_step)
    if (exists(i) && y + 2 * i * step < height) *reinterpret_cast<uint4*>(to) = results[i];
}

}  // namespace onnxfuse::sm80_depthwise
