// y = second(first(sum + bias) (+ or *) z) * scale + shift, as data.
#pragma once

#include <cstdint>

#include "core/activation.hpp"

namespace onnxfuse {

enum class Residual : int { kNone, kAdd, kMul };

struct Epilogue {
  Activation first, second;
  Residual residual = Residual::kNone;
  bool affine = false;  // a scale, a shift or both
  bool operator==(const Epilogue&) const = default;

  // One of those that most networks use, and that the kernels have straight code for.
  bool is_common() const {
    using enum ActivationKind;
    return !affine && residual != Residual::kMul && second.is_clamp() &&
           (first.is_clamp() || first.kind == kLeakyRelu || first.kind == kSilu ||
            first.kind == kHardSwish || first.kind == kGelu);
  }
};

// A null pointer leaves its step out. All but `residual` hold one value per output channel.
struct EpilogueBuffers {
  const float* bias = nullptr;
  const void* residual = nullptr;
  const float *scale = nullptr, *shift = nullptr;
  const float *slope = nullptr, *slope2 = nullptr;
};

// The epilogue of one element. `z` is ignored when there is no residual.
ONNXFUSE_PORTABLE float finish_element(const Epilogue& epilogue, const EpilogueBuffers& buffers,
                                       int64_t channel, float sum, float z) {
  if (buffers.bias) sum += buffers.bias[channel];
  sum = activate(epilogue.first, sum, buffers.slope ? buffers.slope[channel] : 0);
  if (epilogue.residual == Residual::kAdd) sum += z;
  if (epilogue.residual == Residual::kMul) sum *= z;
  sum = activate(epilogue.second, sum, buffers.slope2 ? buffers.slope2[channel] : 0);
  if (buffers.scale) sum *= buffers.scale[channel];
  if (buffers.shift) sum += buffers.shift[channel];
  return sum;
}

}  // namespace onnxfuse
