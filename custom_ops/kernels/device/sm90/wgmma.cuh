// CuTe's warpgroup matrix instructions, on plain arrays and descriptors chosen at run time.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>

#include "kernels/device/sm90/primitives.cuh"

namespace onnxfuse {

// The instructions for rows of 32 bytes. float is TF32. CuTe's own selector would choose the same,
// but its header is 32,000 lines more for every source.
template <class T, int kColumns> struct WgmmaAtoms;

namespace gmma = cute::SM90::GMMA;

#define ONNXFUSE_WGMMA_PAIR_ATOMS(N)                                                        \
  template <> struct WgmmaAtoms<__half, N> {                                                \
    using Shared = gmma::MMA_64x##N##x16_F32F16F16_SS<gmma::Major::K, gmma::Major::K>;      \
    using Registers = gmma::MMA_64x##N##x16_F32F16F16_RS<gmma::Major::K, gmma::Major::K>;   \
  };                                                                                        \
  template <> struct WgmmaAtoms<__nv_bfloat16, N> {                                         \
    using Shared = gmma::MMA_64x##N##x16_F32BF16BF16_SS<gmma::Major::K, gmma::Major::K>;    \
    using Registers = gmma::MMA_64x##N##x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::K>; \
  };
#define ONNXFUSE_WGMMA_ATOMS(N)                                 \
  ONNXFUSE_WGMMA_PAIR_ATOMS(N)                                  \
  template <> struct WgmmaAtoms<float, N> {                     \
    using Shared = gmma::MMA_64x##N##x8_F32TF32TF32_SS_TN<>;    \
    using Registers = gmma::MMA_64x##N##x8_F32TF32TF32_RS_TN<>; \
  };                                                            \
  template <> struct WgmmaAtoms<int8_t, N> {                    \
    using Shared = gmma::MMA_64x##N##x32_S32U8S8_SS_TN;         \
    using Registers = gmma::MMA_64x##N##x32_S32U8S8_RS_TN;      \
  };
ONNXFUSE_WGMMA_ATOMS(32)
ONNXFUSE_WGMMA_ATOMS(64)
ONNXFUSE_WGMMA_ATOMS(128)
ONNXFUSE_WGMMA_ATOMS(256)
ONNXFUSE_WGMMA_PAIR_ATOMS(96)
ONNXFUSE_WGMMA_PAIR_ATOMS(192)
#undef ONNXFUSE_WGMMA_ATOMS

// sums += a (64 rows of 32 bytes) times b (kColumns rows of 32 bytes), transposed. Without
// `adds`, the product replaces the sums.
template <class T, int kColumns> class Wgmma {
  using Sums = SumOf<T>[kColumns / 2];

  template <class Atom, size_t... kIndex, class... Operands>
  static __device__ __forceinline__ void issue(Sums& sums, std::index_sequence<kIndex...>,
                                               bool adds, const Operands&... operands) {
    using gmma::ScaleOut;
    Atom::fma(operands..., sums[kIndex]..., adds ? ScaleOut::One : ScaleOut::Zero);
  }

 public:
  static __device__ __forceinline__ void from_shared(Sums& sums, uint64_t a, uint64_t b,
                                                     bool adds = true) {
    using Atom = typename WgmmaAtoms<T, kColumns>::Shared;
    issue<Atom>(sums, std::make_index_sequence<kColumns / 2>{}, adds, a, b);
  }

  static __device__ __forceinline__ void from_registers(Sums& sums, const uint32_t (&a)[4],
                                                        uint64_t b, bool adds = true) {
    using Atom = typename WgmmaAtoms<T, kColumns>::Registers;
    issue<Atom>(sums, std::make_index_sequence<kColumns / 2>{}, adds, a[0], a[1], a[2], a[3], b);
  }
};

// Keeps the compiler from moving uses of these registers across the asynchronous instructions.
template <class Value, int kRows, int kCount>
__device__ __forceinline__ void pin_registers(Value (&values)[kRows][kCount]) {
#pragma unroll
  for (int i = 0; i < kRows * kCount; ++i)
    cute::warpgroup_fence_operand(values[i / kCount][i % kCount]);
}

}  // namespace onnxfuse
