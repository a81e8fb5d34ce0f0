// The epilogues that most networks use, as straight code on all of a thread's sums at once.
//
// The general one (general.cuh) is a loop around every activation's code, and its branches and
// instruction-cache misses cost a small layer as much as its arithmetic.
#pragma once

#include "core/epilogue.hpp"
#include "kernels/device/pairs.cuh"

namespace onnxfuse {

// y = clamp(activation(sum) + z)
class CommonEpilogue {
 public:
  CommonEpilogue() = default;
  explicit CommonEpilogue(const Epilogue& epilogue) : adds_(epilogue.residual == Residual::kAdd) {
    using enum ActivationKind;
    const Activation& first = epilogue.first;
    applies_ = epilogue.is_common();
    const bool only_clamps = first.is_clamp() && !adds_ && epilogue.second.kind == kIdentity;
    kind_ = only_clamps ? kIdentity : first.kind;
    alpha_ = first.alpha, early_ = Clamp(first),
    last_ = Clamp(only_clamps ? first : epilogue.second);
  }

  __host__ __device__ bool applies() const { return applies_; }
  __host__ __device__ bool adds() const { return adds_; }
  __host__ __device__ bool only_clamps() const {
    return applies_ && !adds_ && kind_ == ActivationKind::kIdentity;
  }

  template <class T, int N> __device__ __forceinline__ void activate(float (&values)[N]) const {
    using enum ActivationKind;
    if (kind_ == kIdentity) return;
    if (kind_ == kSilu)
      detail::map(values, [](float x) { return silu<T>(x); });
    else if (kind_ == kLeakyRelu)
      detail::map(values, [&](float x) { return x < 0 ? alpha_ * x : x; });
    else if (kind_ == kHardSwish)
      detail::map(values, [](float x) { return detail::hard_swish(x); });
    else if (kind_ == kGelu)
      detail::map(values, [](float x) { return gelu<T>(x); });
    else
      detail::map(values, [&](float x) { return detail::clip(x, early_.low, early_.high); });
  }

  template <int N> __device__ __forceinline__ void clamp(float (&values)[N]) const {
    if (last_.low != -INFINITY || last_.high != INFINITY)
      detail::map(values, [&](float x) { return detail::clip(x, last_.low, last_.high); });
  }

  // Clamps the values, and rounds them to T in 32-bit words.
  template <class T, int N>
  __device__ __forceinline__ void round(const float (&values)[N],
                                        uint32_t (&words)[N * sizeof(T) / 4]) const {
    const auto each = [&](auto make) {
#pragma unroll
      for (int i = 0; i < N * sizeof(T) / 4; ++i) words[i] = make(i);
    };
    if constexpr (sizeof(T) == 4) {
      each([&](int i) { return __float_as_uint(detail::clip(values[i], last_.low, last_.high)); });
    } else {
      if (last_.low == 0) {
        each([&](int i) { return pack_relu_pair<T>(values[2 * i], values[2 * i + 1]); });
      } else {
        each([&](int i) { return pack_pair<T>(values[2 * i], values[2 * i + 1]); });
        if (last_.low != -INFINITY)
          each(
              [&](int i) { return max_of_pairs<T>(words[i], pack_pair<T>(last_.low, last_.low)); });
      }
      if (last_.high != INFINITY)
        each(
            [&](int i) { return min_of_pairs<T>(words[i], pack_pair<T>(last_.high, last_.high)); });
    }
  }

  // Whether with_activation() serves. It leaves out Gelu, since each case copies the caller's loop.
  bool applies_to_pairs() const { return applies_ && kind_ != ActivationKind::kGelu; }

  // For an epilogue of one activation: calls `body` with the function that activates and rounds a
  // pair. One branch around the caller's whole loop needs the fewest registers.
  template <class T, class Body> __device__ __forceinline__ void with_activation(Body body) const {
    using enum ActivationKind;
    const auto with = [&](auto function) {
      body([&](float x, float y) { return pack_pair<T>(function(x), function(y)); });
    };
    if (kind_ == kSilu)
      with([](float x) { return silu<T>(x); });
    else if (kind_ == kHardSwish)
      with([](float x) { return detail::hard_swish(x); });
    else if (kind_ == kLeakyRelu)
      with([&](float x) { return x < 0 ? alpha_ * x : x; });
    else if (last_.low != 0)
      body([&](float x, float y) { return last_.pack<T>(x, y); });
    else if (last_.high != INFINITY)
      body([&](float x, float y) {
        return min_of_pairs<T>(pack_relu_pair<T>(x, y), pack_pair<T>(last_.high, last_.high));
      });
    else
      body([](float x, float y) { return pack_relu_pair<T>(x, y); });
  }

 private:
  // x * (1 + tanh(u)) / 2. The hardware's tanh halves the special-function work, but is too coarse
  // for a float32 result.
  template <class T> static __device__ __forceinline__ float gate(float x, float u) {
    if (sizeof(T) == 4) return x * detail::sigmoid(2 * u);
    asm("tanh.approx.f32 %0, %0;" : "+f"(u));
    return fmaf(0.5f * x, u, 0.5f * x);
  }

  template <class T> static __device__ __forceinline__ float silu(float x) {
    return sizeof(T) == 4 ? x * detail::sigmoid(x) : gate<T>(x, 0.5f * x);
  }

  // The polynomial is a minimax fit to atanh(erf(x / sqrt(2))), which puts the result within 3.1e-6
  // of the exact Gelu. It grows without bound, so that the tails need no clamp.
  template <class T> static __device__ __forceinline__ float gelu(float x) {
    const float s = x * x;
    const float high = -1.24861646e-4f + s * (-3.05810063e-5f + s * 1.11908207e-6f);
    return gate<T>(x, x * (0.797828138f + s * (3.64687927e-2f + s * high)));
  }

  int applies_ = false, adds_ = false;
  ActivationKind kind_;
  float alpha_;
  Clamp early_, last_;
};

}  // namespace onnxfuse
