// Kernel launches that overlap with the kernel ahead (programmatic dependent launch, Hopper on).
//
// Every kernel started through launch() must call wait_for_inputs() before it reads an activation
// or writes global memory, and at least one thread of each block must reach that call.
#pragma once

namespace onnxfuse {

// Lets the next kernel become resident and run up to its own wait.
__device__ __forceinline__ void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns when all earlier work on the stream is complete and visible. Read activations with plain
// loads afterwards: the compiler may move __ldg and `const __restrict__` loads above this call.
__device__ __forceinline__ void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace onnxfuse
