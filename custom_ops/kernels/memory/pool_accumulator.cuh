// The running maximum or sum of a vector of channels.
#pragma once

#include "kernels/device/pairs.cuh"
#include "ops/pool.hpp"

namespace onnxfuse {

template <class T, int V, PoolMode kMode> struct PoolAccumulator {
  float values[V];

  // What a tap outside the input counts as.
  static __device__ __forceinline__ Vector<T, V> neutral() {
    return Vector<T, V>::from_floats(PoolAccumulator().values);
  }

  __device__ __forceinline__ PoolAccumulator() {
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = pool_start(kMode);
  }

  // A maximum is exact in any type, so 16-bit taps are compared two at a time, and converted once.
  template <int kTaps> __device__ __forceinline__ void add(Vector<T, V> (&taps)[kTaps]) {
    constexpr bool kPacked = kMode == PoolMode::kMax && Vector<T, V>::kPaired;
    if constexpr (kPacked) {
#pragma unroll
      for (int tap = 1; tap < kTaps; ++tap)
#pragma unroll
        for (int i = 0; i < V / 2; ++i)
          taps[0].words[i] = max_of_pairs<T>(taps[0].words[i], taps[tap].words[i]);
    }
#pragma unroll
    for (int tap = 0; tap < (kPacked ? 1 : kTaps); ++tap)
#pragma unroll
      for (int i = 0; i < V; ++i) values[i] = pool_step(kMode, values[i], taps[tap][i]);
  }

  // `count` is what a mean divides by.
  __device__ __forceinline__ Vector<T, V> result(float count) {
    if constexpr (kMode == PoolMode::kAverage) {
      const float share = __frcp_rn(fmaxf(count, 1));
#pragma unroll
      for (int i = 0; i < V; ++i) values[i] *= share;
    }
    return Vector<T, V>::from_floats(values);
  }
};

}  // namespace onnxfuse
