// y = second(first(sum + bias) (+ or *) z) * scale + shift, as data.
#pragma once

#include "core/activation.hpp"

namespace onnxfuse {

enum class Residual : int { kNone, kAdd, kMul };

// Bits of ConvProblem::residual_broadcast.
enum BroadcastAxis {
  kBatchAxis = 1,
  kDepthAxis = 2,
  kHeightAxis = 4,
  kWidthAxis = 8,
  kChannelAxis = 16
};

struct Epilogue {
  Activation first, second;
  Residual residual = Residual::kNone;
  bool affine = false;  // a scale, a shift or both
  bool operator==(const Epilogue&) const = default;

  bool has_snake() const { return first.is_snake() || second.is_snake(); }
  // One of those that most networks use, and that the kernels have straight code for.
  bool is_common() const {
    using enum ActivationKind;
    return !affine && residual != Residual::kMul && second.is_clamp() &&
           (first.is_clamp() || first.kind == kLeakyRelu || first.kind == kSilu ||
            first.kind == kHardSwish || first.kind == kGelu);
  }
};

}  // namespace onnxfuse
