#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "kernels/device/sm90/primitives.cuh"

namespace onnxfuse::sm90_depthwise {

// Puts results where a TMA store takes them from. `chunk` is this warp's 16 bytes of each pixel.
template <int kRows>
__device__ __forceinline__ void stage_results(char* staging, int row_bytes, bool stacked, int chunk,
                                              const uint32_t (&words)[2 * kRows]) {
  const int lane = threadIdx.x % 32, pitch = (stacked ? 8 : 16) * row_bytes;
  const int pixel = lane % 8 + lane / 8 % 2 * (stacked ? 8 * kRows : 8);
  // Rows are whole multiples of eight pixels, so they share one swizzle.
  char* const to =
      staging + swizzled(pixel * row_bytes + chunk * 16, row_bytes) + lane / 16 * pitch;
  const auto at = [&](int y) -> auto& {
    return *reinterpret_cast<cute::uint128_t*>(to + y * pitch);
  };
#pragma unroll
  for (int y = 0; y + 1 < kRows; y += 2)
    cute::SM90_U32x4_STSM_N::copy(words[2 * y], words[2 * y + 1], words[2 * y + 2],
                                  words[2 * y + 3], at(y));
  if constexpr (kRows % 2)
    cute::SM90_U32x2_STSM_N::copy(words[2 * kRows - 2], words[2 * kRows - 1], at(kRows - 1));
  cute::tma_store_fence();
}

}  // namespace onnxfuse::sm90_depthwise
