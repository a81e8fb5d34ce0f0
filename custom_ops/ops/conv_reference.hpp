// The definition of one output element, shared by the CPU kernel and the general CUDA kernel.
#pragma once

#include "ops/conv_buffers.hpp"

namespace onnxfuse {

// The input position that `tap` reads for output position `at`, or -1 where it reads a zero.
ONNXFUSE_PORTABLE int64_t source_position(const Axis& axis, bool transposed, int64_t at,
                                          int64_t tap, PadMode mode = PadMode::kZeros) {
  int64_t position = at * axis.stride + tap * axis.dilation - axis.pad;
  if (transposed) {
    position = at + axis.pad - tap * axis.dilation;
    if (position % axis.stride != 0) return -1;
    position /= axis.stride;
  }
  return padded_position(mode, position, axis.input);
}

// An element of a tensor whose `type` is float32 or uint8, or else the weights' type T.
template <class T>
ONNXFUSE_PORTABLE float element_at(const void* data, DataType type, int64_t index) {
  if (type == DataType::kUInt8) return static_cast<const uint8_t*>(data)[index];
  return type == DataType::kFloat32 ? static_cast<const float*>(data)[index]
                                    : float(static_cast<const T*>(data)[index]);
}

// One element of the input after the prologue, rounded to T. `pixel` counts within the sample.
template <class T>
ONNXFUSE_PORTABLE float prepared_input(const ConvProblem& problem, const ConvBuffers& buffers,
                                       int64_t sample, int64_t pixel, int64_t channel) {
  const int64_t at =
      problem.channels_first_input
          ? (sample * problem.channels + channel) * problem.input_area() + pixel
          : (sample * problem.input_area() + pixel) * problem.input_pitch() + channel;
  float x = float(T(element_at<T>(buffers.get(Operand::kX), problem.types.input, at)));
  if (!problem.prologue.any()) return x;
  if (const float* scale = buffers.get<float>(Operand::kInputScale)) x *= scale[channel];
  if (const float* shift = buffers.get<float>(Operand::kInputShift)) x += shift[channel];
  if (const float* norm = buffers.get<float>(Operand::kInputNorm)) {
    norm += sample * 2 * problem.channels + channel;
    x = fmaf(x, norm[0], norm[problem.channels]);
  }
  if (problem.prologue.activation.is_snake())
    x = snake(x, buffers.get<float>(Operand::kInputSlope)[channel],
              buffers.get<float>(Operand::kInputFrequency)[channel]);
  else
    x = activate(problem.prologue.activation, x);
  if (const T* gate = buffers.get<T>(Operand::kInputGate))
    x *= float(gate[sample * problem.channels + channel]);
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

// Calls visit(tap, pixel within the sample) for each tap that reads the input at an output
// position.
template <class Visit>
ONNXFUSE_PORTABLE void each_tap(const ConvProblem& problem, const int64_t (&at)[3], Visit visit) {
  const auto& [depth, height, width] = problem.axes;
  int64_t tap = 0;
  ONNXFUSE_ROLLED
  for (int64_t t = 0; t < depth.kernel; ++t) {
    const int64_t d = source_position(depth, problem.transposed, at[0], t, problem.pad_mode);
    ONNXFUSE_ROLLED
    for (int64_t r = 0; r < height.kernel; ++r) {
      const int64_t h = source_position(height, problem.transposed, at[1], r, problem.pad_mode);
      ONNXFUSE_ROLLED
      for (int64_t s = 0; s < width.kernel; ++s, ++tap) {
        const int64_t w = source_position(width, problem.transposed, at[2], s, problem.pad_mode);
        if (d >= 0 && h >= 0 && w >= 0) visit(tap, (d * height.input + h) * width.input + w);
      }
    }
  }
}

// The convolution alone, without bias, at one output position.
template <class T>
ONNXFUSE_PORTABLE float convolve_sum(const ConvProblem& problem, const ConvBuffers& buffers,
                                     int64_t sample, const int64_t (&at)[3], int64_t filter) {
  const int64_t channels = problem.group_channels();
  const int64_t first_channel = filter / problem.group_filters() * channels;
  const T* weights = buffers.get<T>(Operand::kW) + filter * problem.taps() * channels;
  float sum = 0;
  each_tap(problem, at, [&](int64_t tap, int64_t source) {
    ONNXFUSE_ROLLED
    for (int64_t c = 0; c < channels; ++c)
      sum += prepared_input<T>(problem, buffers, sample, source, first_channel + c) *
             float(weights[tap * channels + c]);
  });
  return sum;
}

// The epilogue of one output element.
template <class T>
ONNXFUSE_PORTABLE float finish_element(const ConvProblem& problem, const ConvBuffers& buffers,
                                       int64_t sample, const int64_t (&at)[3], int64_t filter,
                                       float sum) {
  const auto own = [&](Operand vector, float absent) {
    return buffers.get(vector) ? buffers.get<float>(vector)[filter] : absent;
  };
  const Epilogue& epilogue = problem.epilogue;
  const T* residual = buffers.get<T>(Operand::kZ);
  const float z = residual ? float(residual[residual_index(problem, sample, at, filter)]) : 0;
  // Adding -0 changes no value, not even the sign of a zero.
  sum = activate(epilogue.first, sum + own(Operand::kB, -0.f), own(Operand::kSlope, 0),
                 own(Operand::kFrequency, 0));
  if (epilogue.residual == Residual::kAdd) sum += z;
  if (epilogue.residual == Residual::kMul) sum *= z;
  sum = activate(epilogue.second, sum, own(Operand::kSlope2, 0), own(Operand::kFrequency2, 0));
  if (buffers.get(Operand::kScale)) sum *= own(Operand::kScale, 1);
  if (buffers.get(Operand::kShift)) sum += own(Operand::kShift, 0);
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
  return finish_element<T>(problem, buffers, sample, at, filter, sum);
}

// Where the element of the result at flat position `index` lies in the output, gaps included, or -1
// if its filter is dropped.
ONNXFUSE_PORTABLE int64_t stored_position(const ConvProblem& problem, int64_t index) {
  const Store& store = problem.store;
  const int64_t channels = problem.stored_channels(), filter = index % problem.filters;
  if (filter >= problem.filters - store.dropped) return -1;
  int64_t rest = index / problem.filters, phase = filter / channels, pixel = 0, area = 1;
  ONNXFUSE_ROLLED
  for (int i = 2; i >= 0; --i) {
    const int64_t size = problem.axes[i].output, factor = store.shuffle[i];
    pixel += (rest % size * factor + phase % factor) * area;
    rest /= size, phase /= factor, area *= size * factor;
  }
  const int64_t sample = rest, channel = filter % channels;
  return store.channels_first ? (sample * channels + channel) * area + pixel
                              : (sample * area + pixel) * problem.stored_pitch() + channel;
}

// Rounds and stores the output element that lies `at` elements on, gaps included.
template <class T>
ONNXFUSE_PORTABLE void store_element(const ConvProblem& problem, const ConvBuffers& buffers,
                                     int64_t at, float value) {
  if (problem.types.output == DataType::kFloat32)
    buffers.output<float>()[at] = value;
  else if (problem.types.output == DataType::kUInt8)
    buffers.output<uint8_t>()[at] = problem.quantization.output.byte_for(float(T(value)));
  else
    buffers.output<T>()[at] = T(value);
}

}  // namespace onnxfuse
