// Arithmetic on two 16-bit elements in one register.
#pragma once

#include "core/activation.hpp"
#include "kernels/device/vector.cuh"

namespace onnxfuse {

template <class T, class Operation>
__device__ __forceinline__ uint32_t on_pairs(uint32_t a, uint32_t b, Operation operation) {
  using Pair = typename Traits<T>::Pair;
  const auto result = operation(reinterpret_cast<Pair&>(a), reinterpret_cast<Pair&>(b));
  return reinterpret_cast<const uint32_t&>(result);
}

template <class T> __device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return on_pairs<T>(a, b, [](auto x, auto y) { return __hmul2(x, y); });
}

// Turing has no maximum or minimum of pairs, but its comparisons give masks. This takes the halves
// of `b` where `mask` is set, and keeps a NaN of either.
template <class T>
__device__ __forceinline__ uint32_t select_keeping_nan(uint32_t a, uint32_t b, uint32_t mask) {
  return (a & ~mask | b & mask) |
         on_pairs<T>(b, b, [](auto x, auto y) { return __hneu2_mask(x, y); });
}

template <class T> __device__ __forceinline__ uint32_t mask_of_less(uint32_t a, uint32_t b) {
  return on_pairs<T>(a, b, [](auto x, auto y) { return __hlt2_mask(x, y); });
}

template <class T> __device__ __forceinline__ uint32_t max_of_pairs(uint32_t a, uint32_t b) {
  if constexpr (kTuring)
    return select_keeping_nan<T>(a, b, mask_of_less<T>(a, b));
  else
    return on_pairs<T>(a, b, [](auto x, auto y) { return __hmax2_nan(x, y); });
}

template <class T> __device__ __forceinline__ uint32_t min_of_pairs(uint32_t a, uint32_t b) {
  if constexpr (kTuring)
    return select_keeping_nan<T>(a, b, mask_of_less<T>(b, a));
  else
    return on_pairs<T>(a, b, [](auto x, auto y) { return __hmin2_nan(x, y); });
}

template <class T> __device__ __forceinline__ uint32_t relu_of_pair(uint32_t pair) {
  if constexpr (kTuring)
    return pair & on_pairs<T>(pair, 0, [](auto x, auto y) { return __hgtu2_mask(x, y); });
  else
    return max_of_pairs<T>(pair, 0);
}

// From Ampere on, Relu comes free with the rounding. It keeps NaN.
template <class T> __device__ __forceinline__ uint32_t pack_relu_pair(float low, float high) {
  uint32_t pair;
  if constexpr (kTuring)
    pair = relu_of_pair<T>(pack_pair<T>(low, high));
  else
    asm("cvt.rn.relu.%3.f32 %0, %1, %2;"
        : "=r"(pair)
        : "f"(high), "f"(low), "C"(Traits<T>::kPairName));
  return pair;
}

// Rounding is monotonic, so the clamp may follow it.
template <class T>
__device__ __forceinline__ uint32_t pack_clamped_pair(const Clamp& clamp, float x, float y) {
  return min_of_pairs<T>(max_of_pairs<T>(pack_pair<T>(x, y), pack_pair<T>(clamp.low, clamp.low)),
                         pack_pair<T>(clamp.high, clamp.high));
}

}  // namespace onnxfuse
