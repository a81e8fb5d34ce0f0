// How the kernels whose threads gather their operands walk one axis of a convolution.
#pragma once

#include "kernels/device/divisor.hpp"
#include "ops/conv.hpp"

namespace onnxfuse {

// A transposed convolution of stride s is s ordinary ones per axis, its phases. Phase f makes every
// s-th output from the taps f, f + s, ..., and walks the input backwards. An ordinary convolution
// has one phase.
struct AxisWalk {
  Divisor phases, positions, taps;  // the last two are the most that any phase has
  int input, output, kernel, pad, input_step, tap_step;

#ifdef __CUDACC__
  // Takes this axis's position off `index`. Gives the input of its first tap, and its output.
  __device__ __forceinline__ int2 peel(int& index, int phase, bool transposed) const {
    const int position = positions.peel(index);
    if (!transposed) return {position * input_step - pad, position};
    // Output o reads input (o + pad - tap) / stride.
    const int from = position + phases.divide(pad - phase + phases.value() - 1);
    return {from, from * phases.value() + phase - pad};
  }
#endif
};

inline bool can_walk(const Axis& axis, bool transposed) {
  return !transposed || axis.stride == 1 || axis.dilation == 1;
}

inline AxisWalk walk_of(const Axis& axis, bool transposed) {
  const int64_t phases = transposed ? axis.stride : 1;
  return {.phases = Divisor(phases),
          .positions = Divisor(ceil_div(axis.output, phases)),
          .taps = Divisor(ceil_div(axis.kernel, phases)),
          .input = int(axis.input),
          .output = int(axis.output),
          .kernel = int(axis.kernel),
          .pad = int(axis.pad),
          .input_step = int(axis.stride),
          .tap_step = int(transposed ? -axis.dilation : axis.dilation)};
}

}  // namespace onnxfuse
