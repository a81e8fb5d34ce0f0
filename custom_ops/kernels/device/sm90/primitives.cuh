// Hopper's asynchronous machinery, from CuTe's atoms: barriers, clusters and TMA.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_desc.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <utility>

#include "core/data_type.hpp"
#include "kernels/device/ring.hpp"
#include "kernels/device/sm90/shared_layout.hpp"

namespace onnxfuse {

using Barrier = cutlass::arch::ClusterTransactionBarrier;
static_assert(sizeof(Barrier) == kBytesPerBarrier);

inline constexpr uint64_t kEvictNormal = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);

__device__ __forceinline__ uint64_t* word_of(Barrier& barrier) {
  return reinterpret_cast<uint64_t*>(&barrier);
}

// Sets up the barriers from `first` to `last`. The block must synchronize before it uses them.
//
// A warp sets up one barrier at a time, however many of its lanes ask, and that is slow. So all the
// block's warps share the work.
template <class ArrivalsAt>
__device__ __forceinline__ void start_barriers(Barrier* first, const Barrier* last, int warp,
                                               ArrivalsAt arrivals_at) {
  if (!cute::elect_one_sync()) return;
#pragma unroll 1
  for (Barrier* barrier = first + warp; barrier <= last; barrier += blockDim.x / 32)
    barrier->init(arrivals_at(barrier));
  cutlass::arch::fence_barrier_init();
}

}  // namespace onnxfuse
