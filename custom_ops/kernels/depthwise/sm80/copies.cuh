// Moves a depthwise tile between global and shared memory. A thread takes 16 bytes of one column,
// and walks down it.
#pragma once

#include "kernels/depthwise/sm80/params.hpp"
#include "kernels/depthwise/tile.cuh"

namespace onnxfuse::sm80_depthwise {

// Of 16 bytes, in a tile's input.
__device__ __forceinline__ int columns_of(const Params& p) {
  return (p.box_width << p.stacked) * p.source.chunks.value();
}

// A tile's input as copy_columns() takes it, with zeros outside the image and from `end_channel`
// on. `top_of(second, x, chunk)` is where column x of the first or the second sample starts. A
// column gives its rows in order, from `first_row` on.
template <int kStride, int kElementBytes = 2, class TopOf>
__device__ __forceinline__ auto tile_columns(const Params& p, const Origin& origin, int step,
                                             int first_channel, int end_channel, int line_bytes,
                                             TopOf top_of) {
  return [=, &p](int column, int first_row = 0) {
    const Source& source = p.source;
    const int left = origin.x * kStride - p.pad_left,
              top = origin.y * kStride - p.pad_top + first_row * step;
    const int chunk = source.chunks.peel(column),
              channel = first_channel + chunk * (16 / kElementBytes);
    const bool second = column >= p.box_width;
    if (second) column -= p.box_width;
    const int x = left + column * step, sample = origin.sample + second;
    const bool inside = unsigned(x) < p.borders.width && sample < p.batch && channel < end_channel;
    const unsigned height = inside ? p.borders.height : 0;
    const int64_t pixel = int64_t{sample * p.borders.height + top} * p.borders.width + x;
    const char* from =
        static_cast<const char*>(source.data) + kElementBytes * (pixel * source.pitch + channel);
    char* const to = top_of(second, column, chunk) + first_row * line_bytes;
    return [=, row_step = source.row_step](int y) mutable {
      const Copy copy{to + y * line_bytes, from, unsigned(top + y * step) < height};
      from += row_step;
      return copy;
    };
  };
}

// Starts to copy the kHeight rows of tile_columns().
template <int kHeight, class Columns>
__device__ __forceinline__ void fetch_tile(const Params& p, Columns columns) {
  copy_columns<kHeight, kHeight <= 5 ? 2 : 1>(threadIdx.x, columns_of(p), blockDim.x, columns);
}

// The input of a 3x3 filter's next tile, in Turing's registers. A block has threads for 32 columns
// of pixels. Stride 2 has up to two more, of which a thread takes one row.
template <int kHeight, int kStride> class HeldTile {
 public:
  template <class Columns> __device__ __forceinline__ void start(const Params& p, Columns columns) {
    each(p, columns, [&](int i, const Copy& copy, bool wanted) {
      batch_.start(i, {copy.to, copy.from, copy.exists && wanted});
    });
  }

  template <class Columns>
  __device__ __forceinline__ void land(const Params& p, Columns columns) const {
    each(p, columns, [&](int i, const Copy& copy, bool wanted) {
      if (wanted) batch_.land(i, copy.to);
    });
  }

 private:
  template <class Columns, class Visit>
  static __device__ __forceinline__ void each(const Params& p, Columns columns, Visit visit) {
    static_assert(kHeight <= 16);
    const int own = opaque(threadIdx.x);
    auto rows = columns(own);
#pragma unroll
    for (int y = 0; y < kHeight; ++y) visit(y, rows(y), kStride == 2 || own < columns_of(p));
    if constexpr (kStride == 2) {
      const int row = p.source.chunks.divide(own) / 2;
      const int column = blockDim.x + own - 2 * row * p.source.chunks.value();
      visit(kHeight, columns(column, row)(0), row < kHeight && column < columns_of(p));
    }
  }

  CopyBatch<kHeight + kStride - 1> batch_;
};

// Puts a warp's results in shared memory. `tops` are this lane's places in the strips' first rows.
template <int kRows>
__device__ __forceinline__ void stage_results(char* const (&tops)[2], int line_bytes,
                                              const uint32_t (&words)[2 * kRows]) {
#pragma unroll
  for (int i = 0; i < 2 * kRows; ++i)
    *reinterpret_cast<uint32_t*>(tops[i % 2] + i / 2 * line_bytes) = words[i];
}

// Stores 16 bytes of every other row of column `place % 16`, from row `place / 16` on. `top`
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
