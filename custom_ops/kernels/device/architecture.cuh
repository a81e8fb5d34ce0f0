// What the architecture being compiled for lacks. Only Turing lacks anything.
//
// Kernels keep their names and parameters on every architecture, so these may choose instructions
// and launch bounds, but never a layout that the host sees.
#pragma once

#include "core/data_type.hpp"

namespace onnxfuse {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
inline constexpr bool kTuring = true;
#else
inline constexpr bool kTuring = false;
#endif

// Whether tensors may have the type, and whether tensor cores multiply it, float as TF32.
template <class T> constexpr bool kHasType = !kTuring || !std::is_same_v<T, __nv_bfloat16>;
template <class T>
constexpr bool kMultiplies = !kTuring || std::is_same_v<T, __half> || sizeof(T) == 1;

// The whole of a kernel that the host never launches on this architecture.
__device__ __forceinline__ void absent() { __trap(); }

}  // namespace onnxfuse
