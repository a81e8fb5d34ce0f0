#pragma once

namespace onnxfuse {

// Keeps an address in global memory whole, so that indexing it takes one instruction. The optimizer
// would otherwise work out all its terms again for each access.
template <class T> __device__ __forceinline__ const T* opaque_address(const T* address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

}  // namespace onnxfuse
