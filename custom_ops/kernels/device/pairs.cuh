// Arithmetic on two 16-bit elements in one register.
#pragma once

#include "core/activation.hpp"
#include "kernels/device/vector.cuh"

namespace onnxfuse {

template <class T, class Operation>
__device__ __forceinline__ uint32_t on_pairs(uint32_t a, uint32_t b, Operation operation) {
  using Pair = typename Traits<T>::Pair;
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
  return pack_pair<T, ReluModifier>(low, high);
}

// Rounding is monotonic, so the clamp may follow it.
template <class T>
__device__ __forceinline__ uint32_t pack_clamped_pair(const Clamp& clamp, float x, float y) {
  return min_of_pairs<T>(max_of_pairs<T>(pack_pair<T>(x, y), pack_pair<T>(clamp.low, clamp.low)),
                         pack_pair<T>(clamp.high, clamp.high));
}

}  // namespace onnxfuse
