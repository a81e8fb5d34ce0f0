// The general kernel: one thread per output element. It is slow, and runs every valid problem.
#pragma once

#include "ops/conv_buffers.hpp"
#include "plan/forward.hpp"

namespace onnxfuse::direct {

inline constexpr int kThreads = 128;

using Function = void (*)(ConvProblem, ConvBuffers);
Function function_for(DataType weights);

struct Variant {};

struct Schedule {
  unsigned blocks;
};

// Microseconds.
double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing);

}  // namespace onnxfuse::direct
