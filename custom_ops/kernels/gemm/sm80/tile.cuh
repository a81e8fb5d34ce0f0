// One warp's products for a stage in shared memory, however that was filled.
#pragma once

#include "kernels/device/mma.cuh"
#include "kernels/epilogue/accumulator.cuh"
#include "kernels/gemm/sm80/params.hpp"

namespace onnxfuse::sm80 {

// Rows are 64 bytes; this spreads eight rows of one 16-byte column over all the banks.
__device__ __forceinline__ int tile_offset(int row, int byte) {
  return row * kRowBytes + (byte ^ (row / 2 % 4 * 16));
}

// The warp's inputs start at the stage's row `row`, and its filters at the row `column`. With
// kExact, float32 products are true FMAs in the same layout.
template <bool kExact, class T, int kTilesM, int kColumns>
__device__ __forceinline__ void multiply_stage(const char* stage, int row, int column,
                                               Accumulator<T, kTilesM, kColumns>& accumulator) {
  const int lane = threadIdx.x % 32;
  if constexpr (kExact) {
#pragma unroll 1
    for (int byte = 0; byte < kRowBytes; byte += 16) {
      const auto read = [&](int at) {
        return *reinterpret_cast<const float4*>(stage + tile_offset(at, byte));
      };
      float4 a[2 * kTilesM];
#pragma unroll
      for (int i = 0; i < 2 * kTilesM; ++i) a[i] = read(row + i * 8 + lane / 4);
#pragma unroll
      for (int j = 0; j < kColumns / 4; ++j) {
        const float4 b = read(column + j / 2 * 8 + lane % 4 * 2 + j % 2);
#pragma unroll
        for (int i = 0; i < 2 * kTilesM; ++i) {
          float& sum = accumulator.sums[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2];
          sum = fmaf(a[i].w, b.w, fmaf(a[i].z, b.z, fmaf(a[i].y, b.y, fmaf(a[i].x, b.x, sum))));
        }
      }
    }
  } else {
    const auto read = [&](int at, int byte, uint32_t (&to)[4]) {
      load_operands<T>(stage + tile_offset(at, byte), to);
    };
#pragma unroll
    for (int byte = 0; byte < kRowBytes; byte += 32) {
      uint32_t a[kTilesM][4], b[4];
#pragma unroll
      for (int m = 0; m < kTilesM; ++m) read(row + m * 16 + lane % 16, byte + lane / 16 * 16, a[m]);
#pragma unroll
      for (int n = 0; n < kColumns; n += 16) {
        read(column + n + lane / 16 * 8 + lane % 8, byte + lane / 8 % 2 * 16, b);
#pragma unroll
        for (int m = 0; m < kTilesM; ++m) {
          mma<T>(accumulator.sums[m] + n / 2, a[m], b[0], b[1]);
          mma<T>(accumulator.sums[m] + n / 2 + 4, a[m], b[2], b[3]);
        }
      }
    }
  }
}

}  // namespace onnxfuse::sm80
