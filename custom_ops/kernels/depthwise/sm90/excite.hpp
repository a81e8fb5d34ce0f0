// A squeeze-excite gate in one launch, from the sums that the depthwise kernel leaves behind.
#pragma once

#include <optional>

#include "core/device.hpp"
#include "ops/conv.hpp"

namespace onnxfuse {

// In microseconds, or nothing if the weights do not fit in a cluster's shared memory.
std::optional<double> predict_excitation(const ConvProblem& problem, int tiles,
                                         const Device& device);

// The workspace holds float32 sums by [sample, tile, channel], with `tiles` to a sample.
void run_excitation(const ConvProblem& problem, const ConvBuffers& buffers, int tiles,
                    const Device& device, cudaStream_t stream);

}  // namespace onnxfuse
