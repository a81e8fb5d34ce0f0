// The epilogues that most networks use, as straight code on all of a thread's sums at once.
//
// The general one (general.cuh) is a loop around every activation's code, and its branches and
// instruction-cache misses cost a small layer as much as its arithmetic.
#pragma once

#include "kernels/device/pairs.cuh"
#include "kernels/epilogue/stage.hpp"

namespace onnxfuse::common {

// x * (1 + tanh(u)) / 2, given kGateScale<T> * u. The hardware's tanh halves the special-function
// work, but is too coarse for a float32 result, which takes x * sigmoid(2u).
template <class T> constexpr float kGateScale = sizeof(T) == 4 ? 2 : 1;

template <class T> __device__ __forceinline__ float gate(float x, float scaled) {
  if (sizeof(T) == 4) return x * detail::sigmoid(scaled);
  asm("tanh.approx.f32 %0, %0;" : "+f"(scaled));
  return fmaf(0.5f * x, scaled, 0.5f * x);
}

template <class T> __device__ __forceinline__ float silu(float x) {
  return gate<T>(x, kGateScale<T> / 2 * x);
}

// The polynomial is a minimax fit to atanh(erf(x / sqrt(2))), which puts the result within 3.1e-6
// of the exact Gelu. It grows without bound, so that the tails need no clamp.
template <class T> __device__ __forceinline__ float gelu(float x) {
  const float s = x * x;
  const float high = -1.24861646e-4f + s * (-3.05810063e-5f + s * 1.11908207e-6f);
  return gate<T>(x, kGateScale<T> * (x * (0.797828138f + s * (3.64687927e-2f + s * high))));
}

// Applies a common activation that is no clamp, or else calls `otherwise`.
template <class T, Repertoire kKnows = knows::kAll, int N, class Otherwise>
__device__ __forceinline__ void bend(ActivationKind kind, float alpha, float (&values)[N],
                                     Otherwise otherwise) {
  using enum ActivationKind;
  if (kKnows & knows::kSilu && kind == kSilu)
    detail::map(values, [](float x) { return silu<T>(x); });
  else if (kKnows & knows::kLeaky && kind == kLeakyRelu)
    detail::map(values, [&](float x) { return x < 0 ? alpha * x : x; });
  else if (kKnows & knows::kHardSwish && kind == kHardSwish)
    detail::map(values, [](float x) { return detail::hard_swish(x); });
  else if (kKnows & knows::kRare && kind == kGelu)
    detail::map(values, [](float x) { return gelu<T>(x); });
  else if (kKnows & knows::kRare)
    otherwise();
}

template <class T, Repertoire kKnows = knows::kAll, int N>
__device__ __forceinline__ void activate(const CommonEpilogue& e, float (&values)[N]) {
  if (e.kind == ActivationKind::kIdentity) return;
  bend<T, kKnows>(e.kind, e.alpha, values, [&] {
    detail::map(values, [&](float x) { return detail::clip(x, e.early.low, e.early.high); });
  });
}

template <int N>
__device__ __forceinline__ void clamp(const CommonEpilogue& e, float (&values)[N]) {
  if (e.last.low != -INFINITY || e.last.high != INFINITY)
    detail::map(values, [&](float x) { return detail::clip(x, e.last.low, e.last.high); });
}

// Clamps the values, and rounds them to T in 32-bit words.
template <class T, int N>
__device__ __forceinline__ void round(const CommonEpilogue& e, const float (&values)[N],
                                      uint32_t (&words)[N * sizeof(T) / 4]) {
  const auto each = [&](auto make) {
#pragma unroll
    for (int i = 0; i < N * sizeof(T) / 4; ++i) words[i] = make(i);
  };
  if constexpr (sizeof(T) == 4) {
    each([&](int i) { return __float_as_uint(detail::clip(values[i], e.last.low, e.last.high)); });
  } else {
    if (e.last.low == 0) {
      each([&](int i) { return pack_relu_pair<T>(values[2 * i], values[2 * i + 1]); });
    } else {
      each([&](int i) { return pack_pair<T>(values[2 * i], values[2 * i + 1]); });
      if (e.last.low != -INFINITY)
        each(
            [&](int i) { return max_of_pairs<T>(words[i], pack_pair<T>(e.last.low, e.last.low)); });
    }
    if (e.last.high != INFINITY)
      each(
          [&](int i) { return min_of_pairs<T>(words[i], pack_pair<T>(e.last.high, e.last.high)); });
  }
}

// For an epilogue of one activation: calls `body` with the function that activates and rounds a
// pair. One branch around the caller's whole loop needs the fewest registers.
template <class T, Repertoire kKnows = knows::kAll, class Body>
__device__ __forceinline__ void with_activation(const CommonEpilogue& e, Body body) {
  using enum ActivationKind;
  const auto with = [&](auto function) {
    body([&](float x, float y) { return pack_pair<T>(function(x), function(y)); });
  };
  if (kKnows & knows::kSilu && e.kind == kSilu)
    with([](float x) { return silu<T>(x); });
  else if (kKnows & knows::kHardSwish && e.kind == kHardSwish)
    with([](float x) { return detail::hard_swish(x); });
  else if (kKnows & knows::kLeaky && e.kind == kLeakyRelu)
    with([&](float x) { return x < 0 ? e.alpha * x : x; });
  else if (e.last.low != 0)
    body([&](float x, float y) { return pack_clamped_pair<T>(e.last, x, y); });
  else if (e.last.high != INFINITY)
    body([&](float x, float y) {
      return min_of_pairs<T>(pack_relu_pair<T>(x, y), pack_pair<T>(e.last.high, e.last.high));
    });
  else
    body([](float x, float y) { return pack_relu_pair<T>(x, y); });
}

// The whole of an epilogue that has no residual.
template <class T, Repertoire kKnows = knows::kAll, int N>
__device__ __forceinline__ void finish(const CommonEpilogue& e, float (&values)[N],
                                       uint32_t (&words)[N * sizeof(T) / 4]) {
  activate<T, kKnows>(e, values);
  round<T>(e, values, words);
}

}  // namespace onnxfuse::common
