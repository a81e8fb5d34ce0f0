// Arithmetic on two 16-bit elements in one register.
#pragma once

#include "core/activation.hpp"
#include "kernels/device/vector.cuh"

namespace onnxfuse {

template <class T, class Operation>
__device__ __forceinline__ uint32_t on_pairs(uint32_t a, uint32_t b, Operation operation) {
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  const Pair result = operation(reinterpret_cast<Pair&>(a), reinterpret_cast<Pair&>(b));
  return reinterpret_cast<const uint32_t&>(result);
}

template <class T> __device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return on_pairs<T>(a, b, [](auto x, auto y) { return __hmul2(x, y); });
}

template <class T> __device__ __forceinline__ uint32_t max_of_pairs(uint32_t a, uint32_t b) {
  return on_pairs<T>(a, b, [](auto x, auto y) { return __hmax2_nan(x, y); });
}

template <class T> __device__ __forceinline__ uint32_t min_of_pairs(uint32_t a, uint32_t b) {
  return on_pairs<T>(a, b, [](auto x, auto y) { return __hmin2_nan(x, y); });
}

// Relu comes free with the rounding, and keeps NaN.
template <class T> __device__ __forceinline__ uint32_t pack_relu_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, __half>)
    asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// An activation that is_clamp(). Rounding is monotonic, so the clamp may follow it.
struct Clamp {
  float low = -INFINITY, high = INFINITY;

  Clamp() = default;
  explicit Clamp(const Activation& activation) {
    if (activation.kind == ActivationKind::kRelu) low = 0;
    if (activation.kind == ActivationKind::kClip) low = activation.alpha, high = activation.beta;
  }

  __device__ __forceinline__ bool is_relu() const { return low == 0 && high == INFINITY; }

  template <class T> __device__ __forceinline__ uint32_t pack(float x, float y) const {
    return min_of_pairs<T>(max_of_pairs<T>(pack_pair<T>(x, y), pack_pair<T>(low, low)),
                           pack_pair<T>(high, high));
  }
};

}  // namespace onnxfuse
