#include "kernels/device/launch.cuh"
#include "kernels/device/vector.cuh"
#include "kernels/stem/unfold.hpp"

namespace onnxfuse::unfold {
namespace {

template <class T> __device__ __forceinline__ void copy_weights(const Params& p, int column) {
  const int first = (blockIdx.x - p.pixel_blocks) * kRows;
#pragma unroll 4
  for (int filter = first; filter < min(first + kRows, p.filters); ++filter) {
    const T* from = static_cast<const T*>(p.weights) + filter * p.length;
    float pair[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) pair[i] = column + i < p.length ? float(from[column + i]) : 0.f;
    Vector<T, 2>::from_floats(pair).store(static_cast<T*>(p.padded_weights) +
                                          int64_t{filter} * p.pitch + column);
  }
}

template <class T>
__global__ __launch_bounds__(kThreads) void write(const __grid_constant__ Params p) {
  if constexpr (!kHasType<T>) return absent();
  release_next_kernel();
  const stem::Source& in = p.source;
  // Each row's sample, and the position of its first tap.
  __shared__ int4 corners[kRows];
  if (threadIdx.x < kRows) {
    int sample = min(blockIdx.x * kRows + threadIdx.x, p.pixels - 1), at[3];
#pragma unroll
    for (int i = 2; i >= 0; --i) at[i] = p.outputs[i].peel(sample) * in.stride[i] - in.pad[i];
    corners[threadIdx.x] = {at[2], at[1], at[0], sample};
  }
  __syncthreads();
  wait_for_inputs();
  const int column = 2 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (column >= p.pitch) return;
  if (blockIdx.x >= p.pixel_blocks) return copy_weights<T>(p, column);

  uint32_t bits[2][kRows] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    int rest = column + i, tap[3];
    if (rest >= p.length) break;
    const int channel = p.channels.peel(rest) * in.channel_stride;
#pragma unroll
    for (int axis = 2; axis >= 0; --axis)
      tap[axis] = in.kernel[axis].peel(rest) * in.dilation[axis];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int4 corner = corners[row];
      const int offset = in.offset_of(corner.z + tap[0], corner.y + tap[1], corner.x + tap[2]);
      const int64_t index = corner.w * in.sample_stride + (offset + channel);
      if (offset < 0) continue;
      if (in.is_float)
        bits[i][row] = static_cast<const uint32_t*>(in.data)[index];
      else
        bits[i][row] = static_cast<const uint16_t*>(in.data)[index];
    }
  }
  T* const to = static_cast<T*>(p.matrix) + int64_t{blockIdx.x} * kRows * p.pitch + column;
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const float values[] = {__uint_as_float(bits[0][row]), __uint_as_float(bits[1][row])};
    auto pair = Vector<T, 2>::from_floats(values);
    if constexpr (sizeof(T) == 2)
      if (!in.is_float) pair.words[0] = bits[0][row] | bits[1][row] << 16;
    if (blockIdx.x * kRows + row < p.pixels) pair.store(to + row * p.pitch);
  }
}

}  // namespace

Function function_for(DataType type) {
  return with_type(type, []<class T>(T) -> Function { return write<T>; });
}

}  // namespace onnxfuse::unfold
