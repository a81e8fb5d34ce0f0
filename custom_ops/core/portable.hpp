// Lets one definition serve both the CPU kernels and the CUDA kernels.
#pragma once

#ifdef __CUDACC__
#define ONNXFUSE_PORTABLE __host__ __device__ __forceinline__
#define ONNXFUSE_UNROLL _Pragma("unroll")
#define ONNXFUSE_ROLLED _Pragma("unroll 1")
#else
#define ONNXFUSE_PORTABLE inline
#define ONNXFUSE_UNROLL
#define ONNXFUSE_ROLLED
#endif

namespace onnxfuse {

template <class T> ONNXFUSE_PORTABLE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T> ONNXFUSE_PORTABLE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace onnxfuse
