// The definition of one output element of an 8-bit convolution, for the CPU and for `direct`.
#pragma once

#include "ops/bytes/borders.hpp"
#include "ops/conv_reference.hpp"

namespace onnxfuse {

// Of the output element at flat position `index`.
ONNXFUSE_PORTABLE int32_t integer_sum(const ConvProblem& problem, const ConvBuffers& buffers,
                                      int64_t index) {
  using enum Operand;
  const auto& [depth, height, width] = problem.axes;
  const int64_t filter = index % problem.filters, pixel = index / problem.filters;
  const int64_t at[3] = {pixel / (width.output * height.output) % depth.output,
                         pixel / width.output % height.output, pixel % width.output};
  const int64_t channels = problem.group_channels();
  const uint8_t* const sample =
      buffers.get<uint8_t>(kX) + filter / problem.group_filters() * channels +
      pixel / problem.output_area() * problem.input_area() * problem.input_pitch();
  uint32_t sum = problem.types.output == DataType::kInt32 ? 0 : buffers.get<uint32_t>(kB)[filter];
  if (problem.quantization.summed)
    sum += buffers.get<uint32_t>(kZ)[pixel * problem.residual_pitch() + filter];
  if (const int64_t row = problem.quantization.borders ? border_row(problem, at) : 0)
    sum += buffers.get<uint32_t>(kBorderB)[row * problem.filters + filter];
  each_tap(problem, at, [&](int64_t tap, int64_t source) {
    const uint8_t* x = sample + source * problem.input_pitch();
    const int8_t* w = buffers.get<int8_t>(kW) + (filter * problem.taps() + tap) * channels;
    ONNXFUSE_ROLLED
    for (int64_t c = 0; c < channels; ++c) sum += x[c] * w[c];
  });
  return int32_t(sum);
}

// Before rounding.
template <>
ONNXFUSE_PORTABLE float output_element<int8_t>(const ConvProblem& problem,
                                               const ConvBuffers& buffers, int64_t index) {
  using enum Operand;
  const int64_t filter = index % problem.filters, pixel = index / problem.filters;
  const Quantization& quantization = problem.quantization;
  float value = float(integer_sum(problem, buffers, index));
  if (problem.types.output == DataType::kInt32) return value;
  value = quantization.before(value * buffers.get<float>(kWScale)[filter]);
  value = quantization.after(activate(problem.epilogue.first, value));
  if (const uint8_t* z = buffers.get<uint8_t>(kZ); z && !quantization.summed)
    value += quantization.residual.value_of(z[pixel * problem.residual_pitch() + filter]);
  return activate(problem.epilogue.second, value);
}

// Computes, rounds and stores that element.
template <class T>
ONNXFUSE_PORTABLE void write_element(const ConvProblem& problem, const ConvBuffers& buffers,
                                     int64_t index) {
  const int64_t at = stored_position(problem, index);
  if (at < 0) return;
  if constexpr (sizeof(T) > 1)
    store_element<T>(problem, buffers, at, output_element<T>(problem, buffers, index));
  else if (problem.types.output == DataType::kInt32)
    buffers.output<int32_t>()[at] = integer_sum(problem, buffers, index);
  else if (const float value = output_element<T>(problem, buffers, index);
           problem.types.output == DataType::kUInt8)
    buffers.output<uint8_t>()[at] = problem.quantization.output.byte_for(value);
  else
    buffers.output<__half>()[at] = __half(value);
}

}  // namespace onnxfuse
