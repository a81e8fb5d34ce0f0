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

}  // namespace onnxfuse
