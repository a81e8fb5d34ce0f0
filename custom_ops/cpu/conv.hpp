// The convolution on the CPU: the sums of convolve_element, in the same order, a pixel at a time.
#pragma once

#include "ops/conv.hpp"

namespace onnxfuse {

const char* run_on_cpu(const ConvProblem& problem, const ConvBuffers& buffers);

}  // namespace onnxfuse
