// SpatialResize. A thread takes 16 bytes of a row of the output, and walks down a strip of rows. It
// keeps the input's two nearest rows, already blended along the other axes, so an enlarged image
// costs few loads and two products for each element.
#include <algorithm>
#include <bit>

#include "kernels/device/divisor.hpp"
#include "kernels/device/vector.cuh"
#include "kernels/memory/bytes.hpp"
#include "kernels/memory/elementwise.cuh"
#include "ops/resize.hpp"

namespace onnxfuse {
namespace resizing {

using namespace elementwise;

constexpr int kMostRows = 32, kBlockRows = 1024;  // in a strip, and in all of a block's

struct Doubling {
  const uint4* x;
  uint4* y;
  unsigned items;
  Divisor vectors, width;  // of the input
  int x_pitch, y_pitch;    // from one pixel to the next
};

// Nearest-neighbour doubling of height and width: the threads cover the input, and store four
// times.
__global__ void __launch_bounds__(kMaxThreads, 1)
    double_kernel(const __grid_constant__ Doubling a) {
  release_next_kernel();
  const unsigned item = item_index();
  if (item >= a.items) return;
  int row = int(item);
  const int vector = a.vectors.peel(row), x_at = row * a.x_pitch + vector, w = a.width.peel(row);
  const int next = a.y_pitch, pitch = 2 * a.width.value() * next;
  uint4* y = a.y + 2 * (row * pitch + w * next) + vector;
  wait_knowing(row, pitch, x_at);
  y[0] = y[next] = y[pitch] = y[pitch + next] = a.x[x_at];
}

template <class T> struct Arguments {
  const T* x;
  T* y;
  unsigned items;
  Divisor channels, columns, strips, depth;
  int row_bits, block_rows;  // a strip has 1 << row_bits rows
  // A thread's elements are neighbours. Where the rows are not aligned for that, they are `columns`
  // apart, so that each store is contiguous across the warp.
  bool stores_vectors;
  ResizeAxis axes[3];
  Coordinates coordinates;
  Rounding rounding;
  const T* z;
  int x_pixel, y_pixel, z_pixel;  // elements from one to the next
  Clamp clamp;
};

__device__ __forceinline__ float mix(const Neighbours& near, float first, float second) {
  return near.weight[0] * first + near.weight[1] * second;
}

// The linear mode blends along the last kAxes axes, and the nearest mode has none. With kGathers
// a thread's elements may belong to different pixels, and it loads them one by one.
template <class T, int kAxes, bool kGathers, bool kAdds = false>
__global__ void __launch_bounds__(kMaxThreads, kGathers              ? 1
                                               : kAdds && kAxes == 3 ? 2
                                                                     : 3)
    resize_kernel(const __grid_constant__ Arguments<T> a) {
  if constexpr (!kHasType<T>) return absent();
  constexpr int V = 16 / sizeof(T), kPieces = kGathers ? V : 1, kWidth = V / kPieces;
  constexpr int kSides = kAxes > 0 ? 2 : 1, kPlanes = kAxes == 3 ? 2 : 1;
  release_next_kernel();
  const auto& [depth, height, width] = a.axes;
  const auto locate = [&](const ResizeAxis& axis, int at) -> Neighbours {
    if constexpr (kAxes > 0) return axis.neighbours(a.coordinates, at);
    const int nearest = axis.nearest(a.coordinates, a.rounding, at);
    return {{nearest, nearest}};
  };
  // The block's strips follow each other, and its threads work out their rows together.
  __shared__ __align__(16) Neighbours sources[kBlockRows];
  const int first_strip = a.columns.divide(blockIdx.x * blockDim.x);
  for (int i = threadIdx.x; i < a.block_rows; i += blockDim.x) {
    int strip = first_strip + (i >> a.row_bits);
    const int row = (a.strips.peel(strip) << a.row_bits) + (i & (1 << a.row_bits) - 1);
    sources[i] = locate(height, min(row, height.output - 1));
  }
  __syncthreads();
  if (item_index() >= a.items) return;

  const int x_pitch = width.input * a.x_pixel, y_pitch = width.output * a.y_pixel;
  int sample = int(item_index());
  const int column = a.columns.peel(sample);
  const Neighbours* source = sources + (sample - first_strip << a.row_bits);
  const int first_row = a.strips.peel(sample) << a.row_bits;
  const int plane = a.depth.peel(sample),
            end_row = min(first_row + (1 << a.row_bits), height.output);
  const bool whole = !kGathers || a.stores_vectors;
  const unsigned first = whole ? column * V : column, step = whole ? 1 : a.columns.value();

  Neighbours across[kPieces];  // with offsets in a row
  int y_at = first, z_at = 0;
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    int w = int(min(first + i * step, y_pitch - 1));
    const int channel = a.channels.peel(w);
    across[i] = locate(width, w);
    for (int& at : across[i].at) at = at * a.x_pixel + channel;
    if constexpr (!kGathers) y_at = w * a.y_pixel + channel, z_at = w * a.z_pixel + channel;
  }
  Neighbours planes = kAxes == 2 ? Neighbours{{plane}} : locate(depth, plane);
  for (int& at : planes.at) at = (sample * depth.input + at) * height.input;
  const int rows_before = (sample * depth.output + plane) * height.output + first_row;
  const int z_pitch = width.output * a.z_pixel;
  T* y = a.y + rows_before * y_pitch + y_at;
  const T* z = a.z + rows_before * z_pitch + z_at;
  Neighbours rows = *source;

  using Taps = Vector<T, kWidth>[kPlanes][kSides][kPieces];
  const auto load = [&](Taps& taps, int row) {
#pragma unroll
    for (int i = 0; i < kPlanes * kSides * kPieces; ++i) {
      const int piece = i % kPieces, side = i / kPieces % kSides, deep = i / kPieces / kSides;
      taps[deep][side][piece] = Vector<T, kWidth>::load(
          a.x + ((planes.at[deep] + row) * x_pitch + across[piece].at[side]));
    }
  };
  const auto blend = [&](float (&values)[V], const Taps& taps) {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const auto tap = [&](int deep, int side) { return taps[deep][side][i / kWidth][i % kWidth]; };
      const auto line = [&](int deep) {
        return mix(across[i / kWidth], tap(deep, 0), tap(deep, kSides - 1));
      };
      values[i] = kAxes == 0   ? tap(0, 0)
                  : kAxes == 2 ? line(0)
                               : mix(planes, line(0), line(kPlanes - 1));
    }
  };
  wait_knowing(rows.at[0], rows.at[1], planes.at[0], across[kPieces - 1].at[0]);

  float upper[V], lower[V] = {};
  int held[2] = {-1, -1};
#pragma unroll 1
  for (int row = first_row;; y += y_pitch, z += z_pitch) {
    Vector<T, V> added;
    if constexpr (kAdds) added = Vector<T, V>::load(z);
    if (rows.at[0] != held[0] || rows.at[1] != held[1]) {
      const bool follows = kAxes == 0 || rows.at[0] == held[1];
      Taps above = {}, below;
      if (!follows) load(above, rows.at[0]);
      load(below, rows.at[1]);
      blend(upper, above);
#pragma unroll
      for (int i = 0; i < V; ++i) upper[i] = follows ? lower[i] : upper[i];
      blend(lower, below);
      held[0] = rows.at[0], held[1] = rows.at[1];
    }
    float values[V];
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = kAxes > 0 ? mix(rows, upper[i], lower[i]) : lower[i];
    if constexpr (kAdds) {
#pragma unroll
      for (int i = 0; i < V; ++i) values[i] = a.clamp(values[i] + added[i]);
    }
    if (whole) {
      Vector<T, V>::from_floats(values).store(y);
    } else {
#pragma unroll
      for (int i = 0; i < V; ++i)
        if (first + i * step < y_pitch) y[i * step] = T(values[i]);
    }
    if (++row == end_row) break;
    rows = *++source;
  }
}

bool keeps(const ResizeAxis& axis) { return axis.scale == 1 && axis.input == axis.output; }

// Whether output position p reads input position p / 2.
bool doubles(const Resize& resize, const ResizeAxis& axis) {
  // From 2^23 on, float32 cannot hold p + 0.5.
  if (axis.scale != 2 || axis.output != 2 * int64_t{axis.input} || axis.output > 1 << 23)
    return false;
  const Rounding rounding = resize.rounding;
  if (resize.coordinates == Coordinates::kAsymmetric)
    return rounding == Rounding::kFloor || rounding == Rounding::kPreferFloor;
  return resize.coordinates != Coordinates::kAlignCorners &&
         (rounding == Rounding::kPreferFloor || rounding == Rounding::kPreferCeil);
}

void launch_doubling(const Resize& resize, const Device& device, cudaStream_t stream) {
  const auto& [depth, height, width] = resize.axes;
  const int64_t each = 16 / size_of(resize.type), vectors = resize.channels / each;
  const Doubling a{static_cast<const uint4*>(resize.input),
                   static_cast<uint4*>(resize.output),
                   unsigned(resize.batch * depth.input * height.input * width.input * vectors),
                   Divisor(vectors),
                   Divisor(width.input),
                   int(resize.input_pitch() / each),
                   int(resize.output_pitch() / each)};
  launch(double_kernel, cover(a.items, device), device, stream, a);
}

template <class T, bool kGathers>
const char* launch_strips(const Resize& resize, const Device& device, cudaStream_t stream) {
  ResizeAxis depth = resize.axes[0], height = resize.axes[1], width = resize.axes[2];
  // Strips run along a single axis too, if its pixels are whole sectors.
  if (!kGathers && keeps(height) && height.input == 1 && resize.channels * sizeof(T) >= 32)
    std::swap(height, width);
  const int64_t row_bytes = width.output * resize.channels * sizeof(T);
  const int64_t columns = ceil_div<int64_t>(row_bytes, 16);
  const int64_t threads_in_a_row = resize.batch * depth.output * columns;
  // Strips as long as leave enough threads. Gathering takes longer to set up, so it does with
  // fewer.
  const int64_t enough = int64_t{kGathers ? 1024 : 1536} * device.multiprocessors;
  const auto block_strips = [&](int threads) {
    return int(ceil_div<int64_t>(threads - 1, columns)) + 1;
  };
  int rows = 1;
  while (rows < std::min(kMostRows, height.output) &&
         2 * rows * block_strips(kMaxThreads) <= kBlockRows &&
         threads_in_a_row * ceil_div(height.output, 2 * rows) >= enough)
    rows *= 2;
  const int strips = ceil_div(height.output, rows);
  const LaunchShape shape = cover(threads_in_a_row * strips, device);
  const Arguments<T> a{static_cast<const T*>(resize.input),
                       static_cast<T*>(resize.output),
                       unsigned(threads_in_a_row * strips),
                       Divisor(resize.channels),
                       Divisor(columns),
                       Divisor(strips),
                       Divisor(depth.output),
                       std::countr_zero(unsigned(rows)),
                       rows * block_strips(shape.block.x),
                       access_bytes(row_bytes, {resize.output}) == 16,
                       {depth, height, width},
                       resize.coordinates,
                       resize.rounding,
                       static_cast<const T*>(resize.residual),
                       int(resize.input_pitch()),
                       int(resize.output_pitch()),
                       int(resize.residual_pitch()),
                       resize.clamp};
  const auto run = [&](void (*kernel)(Arguments<T>), const char* name) {
    launch(kernel, shape, device, stream, a);
    return name;
  };
  if constexpr (!kGathers) {
    if (a.z && !resize.linear) return run(resize_kernel<T, 0, false, true>, "resize_nearest_add");
    if (a.z && keeps(depth)) return run(resize_kernel<T, 2, false, true>, "resize_bilinear_add");
    if (a.z) return run(resize_kernel<T, 3, false, true>, "resize_trilinear_add");
  }
  if (!resize.linear) return run(resize_kernel<T, 0, kGathers>, "resize_nearest");
  if (keeps(depth)) return run(resize_kernel<T, 2, kGathers>, "resize_bilinear");
  return run(resize_kernel<T, 3, kGathers>, "resize_trilinear");
}

}  // namespace resizing

const char* run_on_gpu(const Resize& resize, const Device& device, cudaStream_t stream) {
  using namespace resizing;
  int64_t inputs = resize.batch * resize.input_pitch();
  int64_t outputs = resize.batch * std::max(resize.output_pitch(), resize.residual_pitch());
  for (const ResizeAxis& axis : resize.axes) inputs *= axis.input, outputs *= axis.output;
  require_countable(inputs);
  require_countable(outputs);
  const auto& [depth, height, width] = resize.axes;
  const bool vectors =
      access_bytes(resize.channels * size_of(resize.type), {resize.input, resize.output}) == 16;
  if (vectors && !resize.linear && !resize.residual && keeps(depth) && doubles(resize, height) &&
      doubles(resize, width)) {
    launch_doubling(resize, device, stream);
    return "resize_double";
  }
  if (resize.type == DataType::kUInt8) return bytes::resize_nearest(resize, device, stream);
  return with_type(resize.type, [&]<class T>(T) {
    return vectors ? launch_strips<T, false>(resize, device, stream)
                   : launch_strips<T, true>(resize, device, stream);
  });
}

}  // namespace onnxfuse
