// CuTe's warpgroup matrix instructions, on plain arrays and descriptors chosen at run time.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>

#include "kernels/device/sm90/primitives.cuh"

namespace onnxfuse {

template <class T> struct WgmmaElement;
template <> struct WgmmaElement<float> : std::type_identity<cutlass::tfloat32_t> {};
template <> struct WgmmaElement<__half> : std::type_identity<cutlass::half_t> {};
template <> struct WgmmaElement<__nv_bfloat16> : std::type_identity<cutlass::bfloat16_t> {};

// sums += a (64 rows of 32 bytes) times b (kColumns rows of 32 bytes), transposed. Without
// `adds`, the product replaces the sums.
template <class T, int kColumns> class Wgmma {
  using Element = typename WgmmaElement<T>::type;
  using Tile = cute::tuple<cute::_64, cute::Int<kColumns>, cute::Int<32 / sizeof(T)>>;
  using Sums = SumOf<T>[kColumns / 2];

  template <class Atom, size_t... kIndex, class... Operands>
  static __device__ __forceinline__ void issue(Sums& sums, std::index_sequence<kIndex...>,
                                               bool adds, const Operands&... operands) {
    using cute::SM90::GMMA::ScaleOut;
    Atom::fma(operands..., sums[kIndex]..., adds ? ScaleOut::One : ScaleOut::Zero);
  }

 public:
  static __device__ __forceinline__ void from_shared(Sums& sums, uint64_t a, uint64_t b,
                                                     bool adds = true) {
    using Atom = decltype(cute::SM90::GMMA::ss_op_selector<Element, Element, SumOf<T>, Tile>());
    issue<Atom>(sums, std::make_index_sequence<kColumns / 2>{}, adds, a, b);
  }

  static __device__ __forceinline__ void from_registers(Sums& sums, const uint32_t (&a)[4],
                                                        uint64_t b, bool adds = true) {
    using Atom = decltype(cute::SM90::GMMA::rs_op_selector<Element, Element, SumOf<T>, Tile>());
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
