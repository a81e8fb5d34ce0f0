// Small pointwise problems, such as convolutions on 1x1 maps. Latency is all that counts here, so
// a few lanes share each output's dot product and nothing is staged.
#pragma once

#include "core/data_type.hpp"
#include "kernels/epilogue/stage.hpp"
#include "plan/forward.hpp"

namespace onnxfuse::dot {

inline constexpr int kThreads = 256, kAtOnce = 8;

struct Params {
  OutputStage out;
  const void *input, *weights;
  Divisor filters;
  int outputs, channels, lane_shift, constant_weights;
};

using Function = void (*)(Params);
// With `vectors`, each load is 16 bytes, and otherwise one element.
Function function_for(DataType type, bool vectors);

struct Variant {
  int depth;  // each lane takes about this many loads of each operand
};

struct Schedule {
  int run;         // elements in a load
  int lane_shift;  // 1 << this many lanes share an output
};

// Microseconds.
double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing);

}  // namespace onnxfuse::dot
