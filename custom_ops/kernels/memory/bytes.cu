// Requantize, and the max pool and nearest resize of bytes. A thread takes V channels of one pixel.
#include "kernels/device/bytes.cuh"
#include "kernels/device/divisor.hpp"
#include "kernels/device/vector.cuh"
#include "kernels/memory/bytes.hpp"
#include "kernels/memory/elementwise.cuh"
#include "ops/bytes/requantize.hpp"

namespace onnxfuse {
namespace bytes {

using namespace elementwise;

// The items of a launch, and the tensors whose pixels they lie in.
struct Pixels {
  const void* x;
  void* y;
  unsigned items;
  Divisor vectors;
  int x_pitch, y_pitch;

  Pixels(const void* input, void* output, int64_t pixels, int64_t vector_count, int64_t input_pitch,
         int64_t output_pitch)
      : x(input),
        y(output),
        items(unsigned(pixels * vector_count)),
        vectors(vector_count),
        x_pitch(int(input_pitch)),
        y_pitch(int(output_pitch)) {
    require_countable(pixels * output_pitch);
  }
};

template <class Input, class Output, int V>
__global__ void __launch_bounds__(kMaxThreads, 1)
    requantize_kernel(const __grid_constant__ Pixels a, ByteGrid from, Clamp clamp, ByteGrid to) {
  release_next_kernel();
  if (item_index() >= a.items) return;
  int pixel = int(item_index());
  const int channel = a.vectors.peel(pixel) * V;
  wait_knowing(pixel, channel);
  const auto x =
      Vector<Input, V>::load(static_cast<const Input*>(a.x) + pixel * a.x_pitch + channel);
  float values[8] = {};
#pragma unroll
  for (int i = 0; i < V; ++i)
    values[i] = clamp(sizeof(Input) == 1 ? (x[i] - from.zero) * from.scale : x[i]);
  Output* const y = static_cast<Output*>(a.y) + pixel * a.y_pitch + channel;
  if constexpr (sizeof(Output) > 1)
    Vector<Output, V>::from_floats(values).store(y);
  else if constexpr (V == 8)
    *reinterpret_cast<uint2*>(y) = quantize(to, values);
  else
    *y = uint8_t(quantize(to, values).x);
}

struct Windows {
  Divisor outputs[3];
  PoolAxis axes[3];
};

__device__ __forceinline__ uint8_t larger(uint8_t a, uint8_t b) { return max(a, b); }
__device__ __forceinline__ uint4 larger(uint4 a, uint4 b) {
  return {__vmaxu4(a.x, b.x), __vmaxu4(a.y, b.y), __vmaxu4(a.z, b.z), __vmaxu4(a.w, b.w)};
}

// The pitches count words.
template <class Word>
__global__ void __launch_bounds__(kMaxThreads, 1)
    max_pool_kernel(const __grid_constant__ Pixels a, const __grid_constant__ Windows windows) {
  release_next_kernel();
  if (item_index() >= a.items) return;
  const auto& [depth, height, width] = windows.axes;
  int rest = int(item_index());
  const int word = a.vectors.peel(rest), y_at = rest * a.y_pitch + word;
  const Taps columns = width.inside(windows.outputs[2].peel(rest));
  const Taps rows = height.inside(windows.outputs[1].peel(rest));
  const Taps planes = depth.inside(windows.outputs[0].peel(rest));
  wait_for_inputs();
  Word highest{};
#pragma unroll 1
  for (int t = 0; t < planes.count && columns.count; ++t) {
    const int plane = rest * depth.input + planes.first + t * depth.dilation;
#pragma unroll 1
    for (int r = 0; r < rows.count; ++r) {
      const int row = plane * height.input + rows.first + r * height.dilation;
      constexpr int kTogether = 5;  // taps past the last repeat it
#pragma unroll 1
      for (int first = 0; first < columns.count; first += kTogether) {
#pragma unroll
        for (int s = 0; s < kTogether; ++s) {
          const int column = columns.first + min(first + s, columns.count - 1) * width.dilation;
          const int at = (row * width.input + column) * a.x_pitch + word;
          highest = larger(highest, static_cast<const Word*>(a.x)[at]);
        }
      }
    }
  }
  static_cast<Word*>(a.y)[y_at] = highest;
}

template <class Word>
__global__ void __launch_bounds__(kMaxThreads, 1)
    nearest_kernel(const __grid_constant__ Pixels a, const __grid_constant__ Resize resize) {
  release_next_kernel();
  if (item_index() >= a.items) return;
  int rest = int(item_index());
  int at = a.vectors.peel(rest), pitch = a.x_pitch;
  const int y_at = rest * a.y_pitch + at;
#pragma unroll
  for (int i = 2; i >= 0; --i) {
    const ResizeAxis& axis = resize.axes[i];
    at += axis.nearest(resize.coordinates, resize.rounding, rest % axis.output) * pitch;
    rest /= axis.output, pitch *= axis.input;
  }
  wait_for_inputs();
  static_cast<Word*>(a.y)[y_at] = static_cast<const Word*>(a.x)[at + rest * pitch];
}

const char* max_pool(const Pool& pool, const Device& device, cudaStream_t stream) {
  const int64_t pitches = pool.channels | pool.input_gap | pool.output_gap;
  const int size = access_bytes(pitches, {pool.input, pool.output}) == 16 ? 16 : 1;
  Windows windows;
  int64_t pixels = pool.batch;
  for (int i = 0; i < 3; ++i) {
    windows.axes[i] = pool.axes[i], windows.outputs[i] = Divisor(pool.axes[i].output);
    pixels *= pool.axes[i].output;
  }
  const Pixels a(pool.input, pool.output, pixels, pool.channels / size, pool.input_pitch() / size,
                 pool.output_pitch() / size);
  launch(size == 16 ? max_pool_kernel<uint4> : max_pool_kernel<uint8_t>, cover(a.items, device),
         device, stream, a, windows);
  return "pool_bytes";
}

const char* resize_nearest(const Resize& resize, const Device& device, cudaStream_t stream) {
  const int size = access_bytes(resize.channels, {resize.input, resize.output}) == 16 ? 16 : 1;
  int64_t pixels = resize.batch;
  for (const ResizeAxis& axis : resize.axes) pixels *= axis.output;
  const Pixels a(resize.input, resize.output, pixels, resize.channels / size,
                 resize.input_pitch() / size, resize.output_pitch() / size);
  launch(size == 16 ? nearest_kernel<uint4> : nearest_kernel<uint8_t>, cover(a.items, device),
         device, stream, a, resize);
  return "resize_bytes";
}

}  // namespace bytes

const char* run_on_gpu(const Requantize& step, const Device& device, cudaStream_t stream) {
  using namespace bytes;
  require_countable(step.pixels * (step.channels + step.input_gap));
  step.with_types([&]<class Input, class Output>(Input, Output) {
    const bool vectors = (step.channels | step.input_gap | step.output_gap) % 8 == 0 &&
                         uintptr_t(step.input) % alignof(Vector<Input, 8>) == 0 &&
                         uintptr_t(step.output) % alignof(Vector<Output, 8>) == 0;
    const Pixels a(step.input, step.output, step.pixels, step.channels / (vectors ? 8 : 1),
                   step.channels + step.input_gap, step.channels + step.output_gap);
    launch(vectors ? requantize_kernel<Input, Output, 8> : requantize_kernel<Input, Output, 1>,
           cover(a.items, device), device, stream, a, ByteGrid(step.input_grid), step.clamp,
           ByteGrid(step.output_grid));
  });
  return "requantize";
}

}  // namespace onnxfuse
