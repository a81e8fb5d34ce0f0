#pragma once

#include <cuda_runtime_api.h>

namespace onnxfuse {

// Keeps the stream busy for a time, so that the host can queue work behind it without gaps.
void delay_stream(cudaStream_t stream, int microseconds);

}  // namespace onnxfuse
