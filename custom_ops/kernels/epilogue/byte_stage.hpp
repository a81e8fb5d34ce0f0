// What an 8-bit kernel needs besides its OutputStage. quantized.cuh applies it.
#pragma once

#include "kernels/device/byte_grid.hpp"
#include "kernels/epilogue/stage.hpp"

namespace onnxfuse {

// Values are counted in the output's steps as early as can be: from the sums on, or else from a
// curved activation on. What is then left is to round and saturate them, and to flip their bits.
struct ByteStage {
  enum Part {
    kCurve = 1,
    kResidual = 2,
    kInnerClamp = 4,
    kLowClamp = 8,
    kHighClamp = 16,
    kCurveClamp = 32,
    kHalves = 64,  // the output is float16, and has no steps
  };
  struct Line {
    float slope = 1, offset = 0;
  };

  int parts;
  uint32_t flip;
  Line of_sums, of_curve;
  Clamp inner, last;  // before and after the residual, in steps
  ByteGrid residual;  // its scale is in steps
  const uint32_t* bias;
  const float* scales;

  ActivationKind kind;
  Clamp before;                 // the curve
  const uint32_t* border_bias;  // or null
  struct Border {
    int stride, pad, overhang, counts;  // the first window's last tap is `overhang` past the input
    Divisor dilation;
  } borders[3];

  ByteStage() = default;
  ByteStage(const ConvProblem& problem, const ConvBuffers& buffers);

  // A lean version has a Relu that saturation applies, with or without a residual.
  Repertoire needs() const {
    const int rare_parts = parts & kResidual ? ~(kResidual | kInnerClamp) : ~0;
    return knows::kResidual | (parts & rare_parts || border_bias ? knows::kRare : 0);
  }
};

}  // namespace onnxfuse
