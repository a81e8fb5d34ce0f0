// Pool. A thread computes one vector of channels of one output pixel.
#include "kernels/device/divisor.hpp"
#include "kernels/memory/bytes.hpp"
#include "kernels/memory/elementwise.cuh"
#include "kernels/memory/pool_accumulator.cuh"
#include "ops/pooling/prepared_mean.hpp"

namespace onnxfuse {
namespace pooling {

using namespace elementwise;

template <class T> struct Arguments {
  const T* x;
  T* y;
  unsigned items;
  int x_pitch, y_pitch;  // elements from one pixel to the next
  Divisor vectors, outputs[3];
  PoolAxis axes[3];
  const float *scale, *shift;  // these three are a PreparedMean's
  Clamp clamp;
};

template <class T, int V>
__device__ __forceinline__ void prepare(const Arguments<T>& a, int channel,
                                        Vector<T, V> (&taps)[4]) {
  const auto scale = Vector<float, V>::load(a.scale + channel),
             shift = Vector<float, V>::load(a.shift + channel);
#pragma unroll
  for (Vector<T, V>& tap : taps) {
    float values[V];
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = a.clamp(fmaf(tap[i], scale[i], shift[i]));
    tap = Vector<T, V>::from_floats(values);
  }
}

// A 2-D window of kSize by kSize without dilation. All its loads are in flight at once.
template <class T, int V, PoolMode kMode, int kSize, bool kPrepares = false>
__global__ void __launch_bounds__(kMaxThreads, 1)
    square_pool_kernel(const __grid_constant__ Arguments<T> a) {
  if constexpr (!kHasType<T>) return absent();
  release_next_kernel();
  const unsigned item = item_index();
  if (item >= a.items) return;
  const PoolAxis &height = a.axes[1], &width = a.axes[2];
  int rest = int(item);
  const int channel = a.vectors.peel(rest) * V;
  const int y_at = rest * a.y_pitch + channel;
  const int w = a.outputs[2].peel(rest), h = a.outputs[1].peel(rest);
  const int top = h * height.stride - height.pad, left = w * width.stride - width.pad;
  const int64_t corner = ((int64_t{rest} * height.input + top) * width.input + left) * a.x_pitch;
  const T* row = a.x + corner + channel;
  const auto counted = [](const PoolAxis& axis, int start) {
    return max(min(start + kSize, axis.counted_end) - max(start, axis.counted_begin), 0);
  };
  const int count = counted(height, top) * counted(width, left);
  wait_knowing(rest, y_at, count, height.input, width.input);

  PoolAccumulator<T, V, kMode> pooled;
  Vector<T, V> taps[kSize * kSize];
#pragma unroll
  for (int r = 0; r < kSize; ++r, row += width.input * a.x_pitch) {
#pragma unroll
    for (int s = 0; s < kSize; ++s) {
      Vector<T, V>& tap = taps[r * kSize + s];
      tap = pooled.neutral();
      if (unsigned(top + r) < unsigned(height.input) && unsigned(left + s) < unsigned(width.input))
        tap = Vector<T, V>::load(row + int64_t{s} * a.x_pitch);
    }
  }
  if constexpr (kPrepares) prepare(a, channel, taps);
  pooled.add(taps);
  pooled.result(float(count)).store(a.y + y_at);
}

// Any window, a few taps of a row at a time.
template <class T, int V, PoolMode kMode>
__global__ void __launch_bounds__(kMaxThreads, 1)
    pool_kernel(const __grid_constant__ Arguments<T> a) {
  if constexpr (!kHasType<T>) return absent();
  release_next_kernel();
  const unsigned item = item_index();
  if (item >= a.items) return;
  const PoolAxis &depth = a.axes[0], &height = a.axes[1], &width = a.axes[2];
  int rest = int(item);
  const int channel = a.vectors.peel(rest) * V;
  const int y_at = rest * a.y_pitch + channel;
  const int w = a.outputs[2].peel(rest), h = a.outputs[1].peel(rest), d = a.outputs[0].peel(rest);
  const Taps planes = depth.inside(d), rows = height.inside(h), columns = width.inside(w);
  const float count = float(depth.counted(d)) * float(height.counted(h)) * float(width.counted(w));
  wait_for_inputs();

  constexpr int kTogether = 4;
  PoolAccumulator<T, V, kMode> pooled;
  if (kMode == PoolMode::kMax && !(planes.count && rows.count && columns.count)) {
#pragma unroll
    for (float& value : pooled.values) value = kEmptyMaximum;
  }
#pragma unroll 1
  for (int t = 0; t < planes.count; ++t) {
    const int plane = rest * depth.input + planes.first + t * depth.dilation;
#pragma unroll 1
    for (int r = 0; r < rows.count; ++r) {
      const int row = plane * height.input + rows.first + r * height.dilation;
#pragma unroll 1
      for (int first = 0; first < columns.count; first += kTogether) {
        Vector<T, V> taps[kTogether];
#pragma unroll
        for (int s = 0; s < kTogether; ++s) {
          taps[s] = pooled.neutral();
          if (first + s >= columns.count) continue;
          const int pixel = row * width.input + columns.first + (first + s) * width.dilation;
          taps[s] = Vector<T, V>::load(a.x + pixel * a.x_pitch + channel);
        }
        pooled.add(taps);
      }
    }
  }
  pooled.result(count).store(a.y + y_at);
}

// The side of the window if it is 2-D, square and undilated, or else 0.
int square_size(const Pool& pool) {
  const PoolAxis &depth = pool.axes[0], &height = pool.axes[1], &width = pool.axes[2];
  const bool planar = depth.kernel == 1 && depth.stride == 1 && depth.input == depth.output;
  const bool square = height.kernel == width.kernel && height.dilation == 1 && width.dilation == 1;
  return planar && square ? height.kernel : 0;
}

template <class T, int V> Arguments<T> arguments_for(const Pool& pool) {
  Arguments<T> a{static_cast<const T*>(pool.input), static_cast<T*>(pool.output)};
  a.x_pitch = int(pool.input_pitch()), a.y_pitch = int(pool.output_pitch());
  a.vectors = Divisor(pool.channels / V);
  a.items = unsigned(pool.batch * a.vectors.value());
  for (int i = 0; i < 3; ++i) {
    a.axes[i] = pool.axes[i];
    a.outputs[i] = Divisor(pool.axes[i].output);
    a.items *= pool.axes[i].output;
  }
  return a;
}

void check_sizes(const Pool& pool) {
  int64_t inputs = pool.batch * pool.input_pitch(), outputs = pool.batch * pool.output_pitch();
  for (const PoolAxis& axis : pool.axes) inputs *= axis.input, outputs *= axis.output;
  require_countable(inputs);
  require_countable(outputs);
}

template <class T, int V, PoolMode kMode>
const char* launch_pool(const Pool& pool, const Device& device, cudaStream_t stream) {
  const Arguments<T> a = arguments_for<T, V>(pool);
  const auto run = [&](void (*kernel)(Arguments<T>), const char* name) {
    launch(kernel, cover(a.items, device), device, stream, a);
    return name;
  };
  const int size = square_size(pool);
  if (size == 2) return run(square_pool_kernel<T, V, kMode, 2>, "pool_2x2");
  if (size == 3) return run(square_pool_kernel<T, V, kMode, 3>, "pool_3x3");
  if constexpr (kMode == PoolMode::kMax && sizeof(T) * V == 16)
    if (size == 5) return run(square_pool_kernel<T, V, kMode, 5>, "pool_5x5");
  return run(pool_kernel<T, V, kMode>, "pool_general");
}

}  // namespace pooling

const char* run_on_gpu(const PreparedMean& mean, const Device& device, cudaStream_t stream) {
  using namespace pooling;
  check_sizes(mean.pool);
  with_type(mean.pool.type, [&]<class T>(T) {
    constexpr int V = 16 / sizeof(T);
    Arguments<T> a = arguments_for<T, V>(mean.pool);
    a.scale = mean.scale, a.shift = mean.shift, a.clamp = mean.clamp;
    launch(square_pool_kernel<T, V, PoolMode::kAverage, 2, true>, cover(a.items, device), device,
           stream, a);
  });
  return "pool_2x2_prepared";
}

const char* run_on_gpu(const Pool& pool, const Device& device, cudaStream_t stream) {
  using namespace pooling;
  check_sizes(pool);
  if (pool.type == DataType::kUInt8) return bytes::max_pool(pool, device, stream);
  const int64_t pitches = pool.channels | pool.input_gap | pool.output_gap;
  const int bytes = access_bytes(pitches * size_of(pool.type), {pool.input, pool.output});
  return with_vector(pool.type, bytes, [&](auto value, auto width) {
    using T = decltype(value);
    constexpr int V = decltype(width)::value;
    return pool.mode == PoolMode::kMax
               ? launch_pool<T, V, PoolMode::kMax>(pool, device, stream)
               : launch_pool<T, V, PoolMode::kAverage>(pool, device, stream);
  });
}

}  // namespace onnxfuse
