// The stems' products on mma.sync. The weights lie in shared memory, as one swizzled tile of
// kColumns rows of 32 bytes for each product.
#pragma once

#include "core/family.hpp"
#include "kernels/device/mma.cuh"
#include "kernels/device/sm90/shared_layout.hpp"

namespace onnxfuse::stem {

// sum() keeps the weights of the first kHeld products in registers. A warp has only 16 rows for
// each load of them, so shared memory would otherwise be slower than the tensor cores.
template <class T, int kColumns, int kHeld = 0> class WarpProducts {
 public:
  static constexpr Family kFamily = Family::kSm80;

  // Comes between writing the tiles and the block's barrier.
  static __device__ __forceinline__ void publish_weights() {}

  // Comes before and after a series of add().
  template <class Sums> static __device__ __forceinline__ void pin(Sums&) {}

  __device__ __forceinline__ explicit WarpProducts(const char* tiles) {
    const int lane = threadIdx.x % 32;
    own_row_ = tiles + swizzled((lane / 16 * 8 + lane % 8) * 32 + lane / 8 % 2 * 16, 32);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) load(i, held_[i]);
  }

  // Adds one product to each block of 16 rows.
  template <int kTilesM>
  __device__ __forceinline__ void add(float (&sums)[kTilesM][kColumns / 2],
                                      const uint32_t (&a)[kTilesM][4], int product) const {
    Weights b;
    load(product, b);
#pragma unroll
    for (int m = 0; m < kTilesM; ++m) multiply(sums[m], a[m], b);
  }

  // Sets the sums to those of all the products, which hide the loads that `meanwhile` starts.
  template <int kProducts, class Meanwhile>
  __device__ __forceinline__ void sum(float (&sums)[1][kColumns / 2],
                                      const uint32_t (&a)[kProducts][4],
                                      Meanwhile meanwhile) const {
    meanwhile();
#pragma unroll
    for (float& sum : sums[0]) sum = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) multiply(sums[0], a[i], held_[i]);
#pragma unroll
    for (int i = kHeld; i < kProducts; ++i) {
      Weights b;
      load(i, b);
      multiply(sums[0], a[i], b);
    }
  }

 private:
  using Weights = uint32_t[kColumns / 16][4];

  __device__ __forceinline__ void load(int product, Weights& b) const {
#pragma unroll
    for (int i = 0; i < kColumns / 16; ++i)
      load_matrices(own_row_ + (product * kColumns + i * 16) * 32, b[i]);
  }

  static __device__ __forceinline__ void multiply(float* sums, const uint32_t (&a)[4],
                                                  const Weights& b) {
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i)
      mma<T>(sums + 4 * i, a, b[i / 2][i % 2 * 2], b[i / 2][i % 2 * 2 + 1]);
  }

  const char* own_row_;
  Weights held_[kHeld > 0 ? kHeld : 1];
};

}  // namespace onnxfuse::stem
