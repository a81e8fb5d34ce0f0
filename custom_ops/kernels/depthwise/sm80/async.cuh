// Copies from global to shared memory that run while the block computes.
#pragma once

#include <cute/arch/copy_sm80.hpp>

namespace onnxfuse::sm80_depthwise {

// Starts a copy of 16 bytes. Unless they are `present` it writes zeros, and reads nothing.
__device__ __forceinline__ void copy_chunk(void* to, const void* from, bool present) {
  cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(*static_cast<const uint4*>(from),
                                                     *static_cast<uint4*>(to), present);
}

// Waits for the copies of all the block's threads.
__device__ __forceinline__ void finish_copies() {
  cute::cp_async_fence();
  cute::cp_async_wait<0>();
  __syncthreads();
}

}  // namespace onnxfuse::sm80_depthwise
