// CuTe's warp-level matrix instructions (Ampere on), on plain arrays.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "core/data_type.hpp"

namespace onnxfuse {

// The instructions for rows of 32 bytes and of 16. float is TF32.
template <class T> struct MmaAtoms;
template <> struct MmaAtoms<float> {
  using Long = cute::SM80_16x8x8_F32TF32TF32F32_TN;
};
template <> struct MmaAtoms<__half> {
  using Long = cute::SM80_16x8x16_F32F16F16F32_TN;
  using Short = cute::SM80_16x8x8_F32F16F16F32_TN;
};
template <> struct MmaAtoms<__nv_bfloat16> {
  using Long = cute::SM80_16x8x16_F32BF16BF16F32_TN;
  using Short = cute::SM80_16x8x8_F32BF16BF16F32_TN;
};

// Four matrices of 8 rows by 16 bytes. Lane l gives the address of row l % 8 of matrix l / 8.
__device__ __forceinline__ void load_matrices(const void* row, uint32_t (&to)[4]) {
  cute::SM75_U32x4_LDSM_N::copy(*static_cast<const cute::uint128_t*>(row), to[0], to[1], to[2],
                                to[3]);
}

__device__ __forceinline__ void load_matrices(const void* row, uint32_t (&to)[2]) {
  cute::SM75_U32x2_LDSM_N::copy(*static_cast<const cute::uint128_t*>(row), to[0], to[1]);
}

// Starts copying 16 bytes to shared memory, or zeros if the source does not exist.
__device__ __forceinline__ void copy_or_clear(void* to, const void* from, bool exists) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent; }" ::"r"(
          cute::cast_smem_ptr_to_uint(to)),
      "l"(from), "r"(int(exists)));
}

// Waits, if `wanted`, until at most kPending groups of copies are under way.
template <int kPending> __device__ __forceinline__ void await_copies(bool wanted = true) {
  asm volatile(
      "{ .reg .pred waits; setp.ne.u32 waits, %0, 0; @waits cp.async.wait_group %1; }" ::"r"(
          int(wanted)),
      "n"(kPending));
}

// sums[0..3] += a (16 rows of 32 bytes) times b (8 rows of 32 bytes), transposed.
template <class T>
__device__ __forceinline__ void mma(SumOf<T>* sums, const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
  using Atom = typename MmaAtoms<T>::Long;
  Atom::fma(sums[0], sums[1], sums[2], sums[3], a[0], a[1], a[2], a[3], b0, b1, sums[0], sums[1],
            sums[2], sums[3]);
}

// The same with rows of 16 bytes, for the 16-bit types.
template <class T>
__device__ __forceinline__ void mma(SumOf<T>* sums, const uint32_t (&a)[2], uint32_t b) {
  using Atom = typename MmaAtoms<T>::Short;
  Atom::fma(sums[0], sums[1], sums[2], sums[3], a[0], a[1], b, sums[0], sums[1], sums[2], sums[3]);
}

// Tensor cores truncate float32 to TF32; rounding first halves the error and removes its bias.
__device__ __forceinline__ uint32_t round_to_tf32(float value) {
  uint32_t rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
  return rounded;
}

// load_matrices(), with the result ready for mma<T>().
template <class T, int N>
__device__ __forceinline__ void load_operands(const void* row, uint32_t (&to)[N]) {
  load_matrices(row, to);
  if constexpr (sizeof(T) == 4)
    for (uint32_t& word : to) word = round_to_tf32(__uint_as_float(word));
}

}  // namespace onnxfuse
