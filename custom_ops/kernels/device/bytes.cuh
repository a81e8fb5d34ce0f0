// Between floats and the bytes of a Grid, four to a register.
#pragma once

#include "core/activation.hpp"
#include "kernels/device/byte_grid.hpp"

namespace onnxfuse {

// Byte i of a word, less the zero point. Laid over 2^23 it needs no conversion.
__device__ __forceinline__ float steps_of(const ByteGrid& grid, uint32_t word, int i) {
  return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + i)) - grid.lifted_zero;
}

// Leaves each value in steps, with the zero point added. That comes after the rounding, or an odd
// one would send ties the other way.
template <int N>
__device__ __forceinline__ void to_steps(const ByteGrid& grid, float (&values)[N]) {
  if (grid.zero == 0)
    detail::map(values, [&](float x) { return x * grid.reciprocal; });
  else
    detail::map(values, [&](float x) {
      return fmaf(x, grid.reciprocal, ByteGrid::kRounder) - (ByteGrid::kRounder - grid.zero);
    });
}

// Rounds half to even, and saturates. From sm_86 on the assembler makes two instructions of this.
__device__ __forceinline__ uint32_t pack_bytes(float a, float b, float c, float d) {
  uint32_t word;
  asm("{ .reg .s32 a, b, c, d;"
      "cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;"
      "cvt.pack.sat.u8.s32.b32 %0, d, c, 0; cvt.pack.sat.u8.s32.b32 %0, b, a, %0; }"
      : "=&r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
}

__device__ __forceinline__ uint2 quantize(const ByteGrid& grid, float (&v)[8]) {
  to_steps(grid, v);
  return {pack_bytes(v[0], v[1], v[2], v[3]), pack_bytes(v[4], v[5], v[6], v[7])};
}

}  // namespace onnxfuse
