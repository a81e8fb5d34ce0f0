// Kernel launches that overlap with the kernel ahead (programmatic dependent launch, Hopper on).
//
// Every kernel started through launch() must call wait_for_inputs() before it reads an activation
// or writes global memory, and at least one thread of each block must reach that call.
#pragma once

#include <cuda_runtime.h>

#include "core/device.hpp"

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

struct LaunchShape {
  dim3 grid, block;
  int shared_bytes = 0;
  int cluster = 1;         // blocks per cluster, along x
  bool backwards = false;  // the kernel visits the last pixels first
};

// A kernel that starts where the one ahead of it ended finds that part of its input in L2. So the
// kernels that can go either way choose the opposite of this. Results do not depend on it.
inline thread_local bool last_launch_went_backwards = false;

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const LaunchShape& shape, const Device& device,
            cudaStream_t stream, const Arguments&... arguments) {
  last_launch_went_backwards = shape.backwards;
  // Always the device's limit, so that threads launching with different sizes cannot undercut
  // each other.
  if (shape.shared_bytes > 48 * 1024)
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    device.shared_bytes_per_block),
               "raising a kernel's shared memory limit");
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  // Only Hopper has machine code with the wait in it; later GPUs run the sm_80 PTX.
  if (device.capability == 90) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {unsigned(shape.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{shape.grid, shape.block, size_t(shape.shared_bytes),
                                  stream,     attributes,  count};
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace onnxfuse
