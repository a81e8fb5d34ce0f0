// The common epilogue for a few of a lane's runs: eight filters of one pixel each, or of none if
// that is negative. The residuals are loaded early, so that the products hide the wait.
#pragma once

#include "kernels/epilogue/general.cuh"

namespace onnxfuse {

// Of a warp's runs as partial sums in shared memory. Their halves lie apart, against bank
// conflicts.
inline constexpr int kRunHalfBytes = 32 * 16;

template <class T, int kCount, Repertoire kKnows = knows::kAll> struct Runs {
  int pixels[kCount], filter;
  Vector<T, 8> residuals[kCount];

  __device__ __forceinline__ void load_residuals(const OutputStage& out) {
    if (!out.common.adds) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const T* const from = address_in(static_cast<const T*>(out.residual), out.residual_pitch, i);
      if (pixels[i] >= 0) residuals[i] = Vector<T, 8>::load(from);
    }
  }

  // `sum_at(run, i)` includes the bias.
  template <class SumAt>
  __device__ __forceinline__ void store(const OutputStage& out, SumAt sum_at) const {
    float values[8 * kCount];
#pragma unroll
    for (int i = 0; i < 8 * kCount; ++i) values[i] = sum_at(i / 8, i % 8);
    common::activate<T, kKnows>(out.common, values);
    if (out.common.adds) {
#pragma unroll
      for (int i = 0; i < 8 * kCount; ++i) values[i] += residuals[i / 8][i % 8];
    }
    uint32_t words[4 * kCount];
    common::round<T>(out.common, values, words);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t* const run = words + 4 * i;
      T* const to = address_in(static_cast<T*>(out.output), out.output_pitch, i);
      if (pixels[i] >= 0) *reinterpret_cast<uint4*>(to) = {run[0], run[1], run[2], run[3]};
    }
  }

  // The same for one run, whose sums are in `parts` places, `step` bytes apart.
  __device__ __forceinline__ void store_total(const OutputStage& out, const char* first, int parts,
                                              int step) const {
    static_assert(kCount == 1);
    constexpr int kAtOnce = 4;
    float sums[8] = {};
#pragma unroll 1
    for (; parts > 0; parts -= kAtOnce, first += kAtOnce * step) {
      Vector<float, 4> halves[2 * kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i)
        if (i / 2 < parts)
          halves[i] = Vector<float, 4>::load(
              reinterpret_cast<const float*>(first + i / 2 * step + i % 2 * kRunHalfBytes));
#pragma unroll
      for (int i = 0; i < 8 * kAtOnce; ++i) sums[i % 8] += halves[i / 4][i % 4];
    }
    store(out, [&](int, int i) { return sums[i]; });
  }

 private:
  // Unsigned, the product is one instruction.
  template <class Element>
  __device__ __forceinline__ Element* address_in(Element* tensor, unsigned pitch, int run) const {
    return tensor + filter + uint64_t{unsigned(pixels[run])} * pitch;
  }
};

}  // namespace onnxfuse
