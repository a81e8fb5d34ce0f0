// One warp's products for a row of a banded depthwise filter, on operands in registers.
#pragma once

#include "kernels/device/mma.cuh"
#include "kernels/device/vector.cuh"

namespace onnxfuse::band {

// Lane 4g + q holds what takes input q of each span to output g / 2, in channel g % 2 of each pair.
template <int kHeight, int kSpans>
__device__ __forceinline__ void load_bands(const void* weights, int filter_width, int first_channel,
                                           uint32_t (&to)[4][kHeight][kSpans]) {
  const int lane = threadIdx.x % 32, odd = lane / 4 % 2, first_tap = lane % 4 - lane / 8;
  const auto* from = static_cast<const uint16_t*>(weights) +
                     (first_channel + odd) * kHeight * filter_width + first_tap;
#pragma unroll
  for (int i = 0; i < 4 * kHeight * kSpans; ++i) {
    const int pair = i / kSpans / kHeight, row = i / kSpans % kHeight, span = i % kSpans;
    const uint16_t* line = from + (2 * pair * kHeight + row) * filter_width;
    to[pair][row][span] =
        unsigned(first_tap + 4 * span) < filter_width ? uint32_t(line[4 * span]) << 16 * odd : 0;
  }
}

// Adds one input row. `sums[r]` has then had the filter's rows up to r, so the last is complete.
// Sum 4 * pair + 2 * output + e is for channel e of that pair.
template <class T, int kHeight, int kSpans>
__device__ __forceinline__ void add_row(const Vector<T, 8> (&inputs)[kSpans + 2],
                                        const uint32_t (&bands)[4][kHeight][kSpans],
                                        const float4* bias, uint32_t zero,
                                        float (&sums)[kHeight][16]) {
#pragma unroll
  for (int i = 0; i < 4 * ceil_div(kSpans, 2); ++i) {
    const int pair = i % 4, span = i / 4 * 2;
    // A product needs its inputs in neighbouring registers. Given plain copies, ptxas gathers them
    // again for every product; the results of an instruction it keeps.
    const auto input = [&](int next) {
      const uint32_t word = inputs[span + next].words[pair];
      return kHeight == 1 ? word : span % 4 ? word ^ zero : word | zero;
    };
#pragma unroll
    for (int r = kHeight - 1; r >= 0; --r) {
      float* const to = sums[r] + 4 * pair;
      if (span == 0) {
        const float* from = sums[max(r - 1, 0)] + 4 * pair;
        const float4 start = r == 0 ? bias[pair] : float4{from[0], from[1], from[2], from[3]};
        to[0] = start.x, to[1] = start.y, to[2] = start.z, to[3] = start.w;
      }
      const uint32_t* band = bands[pair][r] + span;
      if (span + 1 < kSpans)
        mma<T>(to, {input(0), input(2), input(1), input(3)}, band[0], band[1]);
      else
        mma<T>(to, {input(0), input(2)}, band[0]);
    }
  }
}

}  // namespace onnxfuse::band
