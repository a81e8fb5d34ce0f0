#include "ops/pointwise.hpp"

namespace onnxfuse {
namespace {

// Adding -0 changes no value, not even the sign of a zero.
float finish(const Pointwise& step, int64_t channel, float x, float z) {
  x = x * step.multiplier.at(channel, 1) + step.bias.at(channel, -0.f);
  x = activate(step.epilogue.first, x, step.slope.at(channel, 0), step.frequency.at(channel, 0));
  z = activate(step.residual_activation, z);
  if (step.epilogue.residual == Residual::kAdd) x += z;
  if (step.epilogue.residual == Residual::kMul) x *= z;
  x = activate(step.epilogue.second, x, step.slope2.at(channel, 0), step.frequency2.at(channel, 0));
  return x * step.scale.at(channel, 1) + step.shift.at(channel, -0.f);
}

template <class T> void run(const Pointwise& step) {
  const FullShape sizes = step.output_shape.full();
  const FullShape x_strides = broadcast_strides(step.input_shape, step.input_gap);
  const FullShape z_strides = broadcast_strides(step.residual_shape, step.residual_gap);
  const T *x = static_cast<const T*>(step.input), *z = static_cast<const T*>(step.residual);
  const T* gate = static_cast<const T*>(step.gate);
  const int64_t area = sizes[1] * sizes[2] * sizes[3];
  for (int64_t pixel = 0; pixel < sizes[0] * area; ++pixel) {
    int64_t x_at = 0, z_at = 0, rest = pixel;
    for (int axis = 3; axis >= 0; rest /= sizes[axis--]) {
      x_at += rest % sizes[axis] * x_strides[axis];
      z_at += rest % sizes[axis] * z_strides[axis];
    }
    const int64_t gate_at = pixel / area * step.gate_pitch();
    const float* norm = step.norm ? step.norm + pixel / area * step.norm_pitch() : nullptr;
    T* y = static_cast<T*>(step.output) + pixel * step.output_pitch();
    for (int64_t c = 0; c < sizes[4]; ++c, x_at += x_strides[4], z_at += z_strides[4]) {
      const int64_t source = c * x_strides[4];
      float value = float(x[x_at]);
      if (norm) value = std::fma(value, norm[source], norm[step.input_shape.channels() + source]);
      if (gate) value *= float(gate[gate_at + source]);
      y[c] = T(finish(step, c, value, z ? float(z[z_at]) : 0));
    }
  }
}

}  // namespace

const char* run_on_cpu(const Pointwise& step) {
  with_type(step.type, [&]<class T>(T) { run<T>(step); });
  return "cpu_pointwise";
}

}  // namespace onnxfuse
