// A stem's input, in the user's own layout and type, and the window that moves over it.
#pragma once

#include "kernels/device/divisor.hpp"
#include "ops/conv.hpp"

namespace onnxfuse::stem {

#ifdef __CUDACC__
// padded_position() for a mode that repeats the input, without branches. A tile may reach past all
// padding, and reads some pixel of the input even there.
__device__ __forceinline__ int folded(int position, int size, PadMode mode) {
  const auto nearest = [&](int at) { return max(min(at, size - 1), 0); };
  const int edge = nearest(position);
  return mode == PadMode::kReflect ? nearest(2 * edge - position) : edge;
}
#endif

struct Source {
  // Any offset plus this is negative, and twice this still fits.
  static constexpr int kOutside = -(1 << 30);

  const void* data = nullptr;
  int is_float;
  int64_t sample_stride;
  int channel_stride, pixel_stride;  // within a sample
  int steps[3];                      // from one position to the next
  int size[3], stride[3], dilation[3], pad[3];
  Divisor kernel[3];
  PadMode pad_mode;

  static bool fits(const ConvProblem& problem) {
    return problem.input_area() * problem.channels < 1 << 30;
  }

  Source() = default;
  explicit Source(const ConvProblem& problem)
      : is_float(problem.types.input == DataType::kFloat32),
        sample_stride(problem.input_area() * problem.channels),
        channel_stride(problem.channels_first_input ? int(problem.input_area()) : 1),
        pixel_stride(problem.channels_first_input ? 1 : int(problem.channels)),
        pad_mode(problem.pad_mode) {
    for (int i = 2; i >= 0; --i) {
      const Axis& axis = problem.axes[i];
      steps[i] = i == 2 ? pixel_stride : steps[i + 1] * size[i + 1];
      size[i] = int(axis.input), stride[i] = int(axis.stride), pad[i] = int(axis.pad);
      dilation[i] = int(axis.dilation), kernel[i] = Divisor(axis.kernel);
    }
  }

#ifdef __CUDACC__
  // What a position on one axis adds to a pixel's place in its sample, or kOutside for zeros.
  __device__ __forceinline__ int offset_along(int axis, int at) const {
    if (pad_mode == PadMode::kZeros && unsigned(at) >= unsigned(size[axis])) return kOutside;
    return folded(at, size[axis], pad_mode) * steps[axis];
  }

  // Where in its sample the pixel that a position reads starts, or -1 for zeros.
  __device__ __forceinline__ int offset_of(int z, int y, int x) const {
    if (unsigned(z) >= unsigned(size[0]) || unsigned(y) >= unsigned(size[1]) ||
        unsigned(x) >= unsigned(size[2])) {
      if (pad_mode == PadMode::kZeros) return -1;
      z = folded(z, size[0], pad_mode), y = folded(y, size[1], pad_mode);
      x = folded(x, size[2], pad_mode);
    }
    return ((z * size[1] + y) * size[2] + x) * pixel_stride;
  }
#endif
};

}  // namespace onnxfuse::stem
