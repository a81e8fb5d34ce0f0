// What an 8-bit kernel needs besides its OutputStage. quantized.cuh applies it.
#pragma once

#include "kernels/device/byte_grid.hpp"
#include "kernels/epilogue/stage.hpp"

namespace onnxfuse {

struct ByteStage {
  const float* scales;
  const uint32_t* border_bias;  // or null
  Clamp before, after, last;    // around the activation, and after the residual
  ActivationKind kind;          // never a clamp
  int stores_halves;
  ByteGrid residual, output;
  struct Border {
    int stride, pad, overhang, counts;  // the first window's last tap is `overhang` past the input
    Divisor dilation;
  } borders[3];

  ByteStage() = default;
  ByteStage(const ConvProblem& problem, const ConvBuffers& buffers);
};

}  // namespace onnxfuse
