// The stems' products on wgmma. See sm80/products.cuh for what each member does.
#pragma once

#include "core/family.hpp"
#include "kernels/device/sm90/wgmma.cuh"

namespace onnxfuse::stem {

template <class T, int kColumns> class WarpgroupProducts {
 public:
  static constexpr Family kFamily = Family::kSm90;

  static __device__ __forceinline__ void publish_weights() {
    cutlass::arch::fence_view_async_shared();
  }

  template <class Sums> static __device__ __forceinline__ void pin(Sums& sums) {
    pin_registers(sums);
  }

  __device__ __forceinline__ explicit WarpgroupProducts(const char* tiles)
      : weights_(tile_descriptor(32) | cute::cast_smem_ptr_to_uint(tiles) / 16) {}

  template <int kTilesM>
  __device__ __forceinline__ void add(float (&sums)[kTilesM][kColumns / 2],
                                      uint32_t (&a)[kTilesM][4], int product) const {
    pin_registers(a);
    cute::warpgroup_arrive();
#pragma unroll
    for (int m = 0; m < kTilesM; ++m)
      Wgmma<T, kColumns>::from_registers(sums[m], a[m], weights_ + product * kColumns * 2);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
  }

  template <int kProducts, class Meanwhile>
  __device__ __forceinline__ void sum(float (&sums)[1][kColumns / 2], uint32_t (&a)[kProducts][4],
                                      Meanwhile meanwhile) const {
    pin_registers(a);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kProducts; ++i)
      Wgmma<T, kColumns>::from_registers(sums[0], a[i], weights_ + i * kColumns * 2, i > 0);
    cute::warpgroup_commit_batch();
    meanwhile();
    cute::warpgroup_wait<0>();
    pin_registers(sums), pin_registers(a);
  }

 private:
  const uint64_t weights_;
};

}  // namespace onnxfuse::stem
