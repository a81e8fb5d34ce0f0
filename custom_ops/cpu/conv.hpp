// The convolution on the CPU: the sums of output_element, in the same order, a pixel at a time.
#pragma once

#include "ops/conv_buffers.hpp"

namespace onnxfuse {

const char* run_on_cpu(const ConvProblem& problem, const ConvBuffers& buffers);

}  // namespace onnxfuse
