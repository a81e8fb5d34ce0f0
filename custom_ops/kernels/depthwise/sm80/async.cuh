#pragma once

#include <cuda_pipeline_primitives.h>

#include "kernels/device/mma.cuh"

namespace onnxfuse::sm80_depthwise {

// Waits for every copy of all the block's threads.
__device__ __forceinline__ void finish_copies() {
  __pipeline_commit();
  await_copies<0>();
  __syncthreads();
}

}  // namespace onnxfuse::sm80_depthwise
