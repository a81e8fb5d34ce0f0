// The warp-level matrix instructions, on plain arrays. float is TF32.
#pragma once

#include "kernels/device/copies.cuh"

namespace onnxfuse {

// Four matrices of 8 rows by 16 bytes. Lane l gives the address of row l % 8 of matrix l / 8.
__device__ __forceinline__ void load_matrices(const void* row, uint32_t (&to)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row)));
}

__device__ __forceinline__ void load_matrices(const void* row, uint32_t (&to)[2]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(to[0]), "=r"(to[1])
               : "r"(shared_address(row)));
}

// sums[0..3] += a (16 rows of 16 bytes) times b (8 rows of 16 bytes), transposed, in a 16-bit type
// or in bytes. Those are unsigned in a and signed in b, and Turing takes eight rows at a time.
template <class T>
__device__ __forceinline__ void mma(SumOf<T>* sums, const uint32_t (&a)[2], uint32_t b) {
  static_assert(sizeof(T) <= 2);
  if constexpr (!kMultiplies<T>) {
    absent();
  } else if constexpr (sizeof(T) == 2) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.%7.%7.f32"
        " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(b), "C"(Traits<T>::kTensorCoreName));
  } else if constexpr (kTuring) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                   : "+r"(sums[2 * i]), "+r"(sums[2 * i + 1])
                   : "r"(a[i]), "r"(b));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.s32.u8.s8.s32"
        " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(b));
  }
}

// With rows of 32 bytes, in any type.
template <class T>
__device__ __forceinline__ void mma(SumOf<T>* sums, const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
  if constexpr (!kMultiplies<T>)
    absent();
  else if constexpr (kTuring)
    mma<T>(sums, {a[0], a[1]}, b0), mma<T>(sums, {a[2], a[3]}, b1);
  else if constexpr (sizeof(T) == 1)
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  else
    asm volatile(
        "mma.sync.aligned.m16n8k%11.row.col.f32.%10.%10.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1),
          "C"(Traits<T>::kTensorCoreName), "n"(int(32 / sizeof(T))));
}

// Tensor cores truncate float32 to TF32; rounding first halves the error and removes its bias.
__device__ __forceinline__ uint32_t round_to_tf32(float value) {
  uint32_t rounded = 0;
  if constexpr (kMultiplies<float>)
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
  else
    absent();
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
