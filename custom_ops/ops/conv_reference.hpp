// The definition of one output element, shared by the CPU kernel and the general CUDA kernel.
#pragma once

#include "ops/conv.hpp"

namespace onnxfuse {

// The input position that `tap` reads for output position `at`, or -1 where it reads padding.
ONNXFUSE_PORTABLE int64_t source_position(const Axis& axis, bool transposed, int64_t at,
                                          int64_t tap) {
  int64_t position = at * axis.stride + tap * axis.dilation - axis.pad;
  if (transposed) {
    position = at + axis.pad - tap * axis.dilation;
    if (position < 0 || position % axis.stride != 0) return -1;
    position /= axis.stride;
  }
  return position >= 0 && position < axis.input ? position : -1;
}

// One element of the input after the prologue, rounded to T. `pixel` counts within the sample.
template <class T>
ONNXFUSE_PORTABLE float prepared_input(const ConvProblem& problem, const ConvBuffers& buffers,
                                       int64_t sample, int64_t pixel, int64_t channel) {
  const int64_t at =
      problem.channels_first_input
          ? (sample * problem.channels + channel) * problem.input_area() + pixel
          : (sample * problem.input_area() + pixel) * problem.input_pitch() + channel;
  float x = problem.input_type == DataType::kFloat32
                ? float(T(static_cast<const float*>(buffers.input)[at]))
                : float(static_cast<const T*>(buffers.input)[at]);
  if (!problem.prologue.any()) return x;
  if (buffers.input_scale) x *= buffers.input_scale[channel];
  if (buffers.input_shift) x += buffers.input_shift[channel];
  x = activate(problem.prologue.activation, x);
  if (buffers.input_gate)
    x *= float(static_cast<const T*>(buffers.input_gate)[sample * problem.channels + channel]);
  return float(T(x));
}

// Where the residual of an output element lies, given the axes that it is broadcast on.
ONNXFUSE_PORTABLE int64_t residual_index(const ConvProblem& problem, int64_t sample,
                                         const int64_t (&at)[3], int64_t filter) {
  const int broadcast = problem.residual_broadcast;
  int64_t index = broadcast & kBatchAxis ? 0 : sample;
  for (int i = 0; i < 3; ++i)
    if (!(broadcast & (kDepthAxis << i))) index = index * problem.axes[i].output + at[i];
  return broadcast & kChannelAxis ? index : index * problem.residual_pitch() + filter;
}

// The convolution alone, without bias, at one output position.
template <class T>
ONNXFUSE_PORTABLE float convolve_sum(const ConvProblem& problem, const ConvBuffers& buffers,
                                     int64_t sample, const int64_t (&at)[3], int64_t filter) {
  const auto& [depth, height, width] = problem.axes;
  const int64_t channels = problem.group_channels();
  const int64_t first_channel = filter / problem.group_filters() * channels;
  const T* weights = static_cast<const T*>(buffers.weights) + filter * problem.taps() * channels;
  float sum = 0;
  ONNXFUSE_ROLLED
  for (int64_t t = 0; t < depth.kernel; ++t) {
    const int64_t d = source_position(depth, problem.transposed, at[0], t);
    ONNXFUSE_ROLLED
    for (int64_t r = 0; r < height.kernel; ++r) {
      const int64_t h = source_position(height, problem.transposed, at[1], r);
      ONNXFUSE_ROLLED
      for (int64_t s = 0; s < width.kernel; ++s, weights += channels) {
        const int64_t w = source_position(width, problem.transposed, at[2], s);
        if (d < 0 || h < 0 || w < 0) continue;
        const int64_t source = (d * height.input + h) * width.input + w;
        ONNXFUSE_ROLLED
        for (int64_t c = 0; c < channels; ++c)
          sum += prepared_input<T>(problem, buffers, sample, source, first_channel + c) *
                 float(weights[c]);
      }
    }
  }
  return sum;
}

// The output element at flat position `index`, before rounding.
template <class T>
ONNXFUSE_PORTABLE float output_element(const ConvProblem& problem, const ConvBuffers& buffers,
                                       int64_t index) {
  const auto& [depth, height, width] = problem.axes;
  const int64_t filter = index % problem.filters, pixel = index / problem.filters;
  const int64_t sample = pixel / problem.output_area();
  const int64_t at[3] = {pixel / (width.output * height.output) % depth.output,
                         pixel / width.output % height.output, pixel % width.output};
  const float sum = convolve_sum<T>(problem, buffers, sample, at, filter);
  const T* residual = static_cast<const T*>(buffers.epilogue.residual);
  const float z = residual ? float(residual[residual_index(problem, sample, at, filter)]) : 0;
  return finish_element(problem.epilogue, buffers.epilogue, filter, sum, z);
}

// Computes and stores the output element at flat position `index`.
template <class T>
ONNXFUSE_PORTABLE void convolve_element(const ConvProblem& problem, const ConvBuffers& buffers,
                                        int64_t index) {
  const int64_t gaps = index / problem.filters * problem.output_gap;
  static_cast<T*>(buffers.output)[index + gaps] = T(output_element<T>(problem, buffers, index));
}

}  // namespace onnxfuse
