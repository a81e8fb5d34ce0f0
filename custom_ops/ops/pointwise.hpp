// y = second(first(norm(x) * gate * multiplier + bias) (+ or *) residual_activation(z)) * scale +
// shift, with x and z broadcast.
//
// Like every step in this folder, it has a non-empty output, and a run returns its kernel's name.
#pragma once

#include "core/data_type.hpp"
#include "core/device.hpp"
#include "core/epilogue.hpp"
#include "ops/shape.hpp"

namespace onnxfuse {

// Null `values` leave their step out.
struct ChannelValues {
  const float* values = nullptr;
  bool shared = false;  // one value serves all channels

  ONNXFUSE_PORTABLE float at(int64_t channel, float absent) const {
    return values ? values[shared ? 0 : channel] : absent;
  }
};

struct Pointwise {
  DataType type = DataType::kFloat32;
  Shape input_shape, residual_shape, output_shape;
  Epilogue epilogue;
  const void *input = nullptr, *residual = nullptr;
  ChannelValues multiplier, bias, slope, slope2, scale, shift;
  // May be the very range that the input or the residual is.
  void* output = nullptr;
  // Null, or one value for each sample and channel of the input.
  const void* gate = nullptr;
  // Other channels between one pixel's and the next's.
  int64_t input_gap = 0, residual_gap = 0, output_gap = 0;
  // Null, or [samples, 2, channels] of the input: the scales, then the shifts.
  const float* norm = nullptr;
  ChannelValues frequency, frequency2;  // of a Snake as the first and the second activation
  Activation residual_activation;       // one without a slope

  int64_t gate_pitch() const { return input_shape[0] == 1 ? 0 : input_shape.channels(); }
  int64_t norm_pitch() const { return 2 * gate_pitch(); }
  int64_t output_pitch() const { return output_shape.channels() + output_gap; }
};

const char* run_on_cpu(const Pointwise& step);
const char* run_on_gpu(const Pointwise& step, const Device& device, cudaStream_t stream);

}  // namespace onnxfuse
