// SpatialResize. A thread takes one vector of channels of one pixel.
#include "kernels/device/divisor.hpp"
#include "kernels/device/vector.cuh"
#include "kernels/memory/elementwise.cuh"
#include "ops/resize.hpp"

namespace onnxfuse {
namespace {

using namespace elementwise;

template <class T> struct Arguments {
  const T* x;
  T* y;
  unsigned items;
  int channels;
  Divisor vectors, sizes[3];  // of the tensor that the threads cover
  ResizeAxis axes[3];
  Coordinates coordinates;
  Rounding rounding;
};

// Nearest-neighbour doubling of height and width: the threads cover the input, and store four
// times.
template <class T, int V>
__global__ void __launch_bounds__(kMaxThreads, 1)
    double_kernel(const __grid_constant__ Arguments<T> a) {
  release_next_kernel();
  const unsigned item = item_index();
  if (item >= a.items) return;
  int row = int(item);
  const int channel = a.vectors.peel(row) * V, w = a.sizes[2].peel(row);
  const int pitch = a.axes[2].output * a.channels;
  T* y = a.y + 2 * (row * pitch + w * a.channels) + channel;
  wait_knowing(row, pitch);
  const auto value = Vector<T, V>::load(a.x + item * V);
  value.store(y);
  value.store(y + a.channels);
  value.store(y + pitch);
  value.store(y + pitch + a.channels);
}

template <class T, int V>
__global__ void __launch_bounds__(kMaxThreads, 1)
    nearest_kernel(const __grid_constant__ Arguments<T> a) {
  release_next_kernel();
  const unsigned item = item_index();
  if (item >= a.items) return;
  int rest = int(item), pitch = a.channels;
  int source = a.vectors.peel(rest) * V;
#pragma unroll
  for (int i = 2; i >= 0; --i) {
    source += a.axes[i].nearest(a.coordinates, a.rounding, a.sizes[i].peel(rest)) * pitch;
    pitch *= a.axes[i].input;
  }
  source += rest * pitch;
  wait_for_inputs();
  Vector<T, V>::load(a.x + source).store(a.y + item * V);
}

// Blends along the last kAxes axes. Any axis before them keeps its size, and counts as batch.
template <class T, int V, int kAxes>
__global__ void __launch_bounds__(kMaxThreads, 1)
    linear_kernel(const __grid_constant__ Arguments<T> a) {
  release_next_kernel();
  const unsigned item = item_index();
  if (item >= a.items) return;
  constexpr int kCorners = 1 << kAxes;
  int rest = int(item), pitch = a.channels;
  const int channel = a.vectors.peel(rest) * V;
  int sources[kCorners];
  float weights[kCorners];
#pragma unroll
  for (int corner = 0; corner < kCorners; ++corner) sources[corner] = channel, weights[corner] = 1;
#pragma unroll
  for (int i = 0; i < kAxes; ++i) {
    const ResizeAxis& axis = a.axes[2 - i];
    const Neighbours near = axis.neighbours(a.coordinates, a.sizes[2 - i].peel(rest));
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
      sources[corner] += near.at[corner >> i & 1] * pitch;
      weights[corner] *= near.weight[corner >> i & 1];
    }
    pitch *= axis.input;
  }
  const T* sample = a.x + rest * pitch;
  wait_for_inputs();

  Vector<T, V> corners[kCorners];
#pragma unroll
  for (int corner = 0; corner < kCorners; ++corner)
    corners[corner] = Vector<T, V>::load(sample + sources[corner]);
  float values[V] = {};
#pragma unroll
  for (int corner = 0; corner < kCorners; ++corner)
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] += weights[corner] * corners[corner][i];
  Vector<T, V>::from_floats(values).store(a.y + item * V);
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

template <class T, int V>
const char* launch_resize(const Resize& resize, const Device& device, cudaStream_t stream) {
  const ResizeAxis* axes = resize.axes;
  const bool doubling =
      !resize.linear && keeps(axes[0]) && doubles(resize, axes[1]) && doubles(resize, axes[2]);
  Arguments<T> a{static_cast<const T*>(resize.input), static_cast<T*>(resize.output)};
  a.channels = int(resize.channels);
  a.vectors = Divisor(resize.channels / V);
  a.items = unsigned(resize.batch * a.vectors.value());
  for (int i = 0; i < 3; ++i) {
    a.axes[i] = axes[i];
    a.sizes[i] = Divisor(doubling ? axes[i].input : axes[i].output);
    a.items *= a.sizes[i].value();
  }
  a.coordinates = resize.coordinates;
  a.rounding = resize.rounding;
  const auto run = [&](void (*kernel)(Arguments<T>), const char* name) {
    launch(kernel, cover(a.items, device), device, stream, a);
    return name;
  };
  if (doubling) return run(double_kernel<T, V>, "resize_double");
  if (!resize.linear) return run(nearest_kernel<T, V>, "resize_nearest");
  if (keeps(axes[0])) return run(linear_kernel<T, V, 2>, "resize_bilinear");
  return run(linear_kernel<T, V, 3>, "resize_trilinear");
}

}  // namespace

const char* run_on_gpu(const Resize& resize, const Device& device, cudaStream_t stream) {
  int64_t inputs = resize.batch * resize.channels, outputs = inputs;
  for (const ResizeAxis& axis : resize.axes) inputs *= axis.input, outputs *= axis.output;
  require_countable(inputs);
  require_countable(outputs);
  const int bytes =
      access_bytes(resize.channels * size_of(resize.type), {resize.input, resize.output});
  return with_vector(resize.type, bytes, [&](auto value, auto width) {
    return launch_resize<decltype(value), decltype(width)::value>(resize, device, stream);
  });
}

}  // namespace onnxfuse
