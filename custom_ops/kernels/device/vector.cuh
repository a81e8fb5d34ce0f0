// N neighbouring elements moved as one access and converted to and from float32.
#pragma once

#include <cstdint>

#include "kernels/device/architecture.cuh"

namespace onnxfuse {

// Two 16-bit elements in one register.
template <class T> __device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  uint32_t pair;
  if constexpr (kTuring) {
    const typename Traits<T>::Pair both{T(low), T(high)};
    pair = reinterpret_cast<const uint32_t&>(both);
  } else {
    asm("cvt.rn.%3.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low), "C"(Traits<T>::kPairName));
  }
  return pair;
}

template <class T> __device__ float2 unpack_pair(uint32_t pair) = delete;

template <> __device__ __forceinline__ float2 unpack_pair<__half>(uint32_t pair) {
  return __half22float2(reinterpret_cast<const __half2&>(pair));
}

template <> __device__ __forceinline__ float2 unpack_pair<__nv_bfloat16>(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}

template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  static constexpr bool kPaired = sizeof(T) == 2 && N % 2 == 0;
  std::conditional_t<kPaired, uint32_t, T> words[kPaired ? N / 2 : N];

  static __device__ __forceinline__ Vector load(const T* from) {
    return *reinterpret_cast<const Vector*>(from);
  }

  __device__ __forceinline__ void store(T* to) const { *reinterpret_cast<Vector*>(to) = *this; }

  static __device__ __forceinline__ Vector from_floats(const float* values) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < N; i += kPaired ? 2 : 1) {
      if constexpr (kPaired)
        vector.words[i / 2] = pack_pair<T>(values[i], values[i + 1]);
      else
        vector.words[i] = T(values[i]);
    }
    return vector;
  }

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (kPaired) {
      const float2 pair = unpack_pair<T>(words[i / 2]);
      return i % 2 ? pair.y : pair.x;
    } else {
      return float(words[i]);
    }
  }
};

}  // namespace onnxfuse
