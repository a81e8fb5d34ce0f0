// Hopper's asynchronous machinery, from CuTe's atoms: barrier rings, swizzles and wgmma.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/numeric_types.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_desc.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <utility>

#include "core/data_type.hpp"

namespace onnxfuse {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

inline constexpr uint64_t kEvictNormal = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);

__device__ __forceinline__ uint64_t* word_of(Barrier& barrier) {
  return reinterpret_cast<uint64_t*>(&barrier);
}

// A position in a ring of buffers. The phase flips on each lap.
struct RingPosition {
  int stage = 0, phase = 0;

  __device__ __forceinline__ void advance(int stages) {
    if (++stage == stages) stage = 0, phase ^= 1;
  }

  __device__ __forceinline__ void skip(const RingPosition& distance, int stages) {
    stage += distance.stage, phase ^= distance.phase;
    if (stage >= stages) stage -= stages, phase ^= 1;
  }
};

// Where TMA puts byte `offset` of a 1024-byte-aligned tile whose rows are `row_bytes` long.
__device__ __forceinline__ uint32_t swizzled(uint32_t offset, int row_bytes) {
  return offset ^ (offset >> 3 & (row_bytes - 16));
}

// The wgmma descriptor of a swizzled K-major tile at shared address 0; add address / 16 to it. The
// swizzle is a function of the address, so a tile may start at any row of a larger one.
__host__ __device__ constexpr uint64_t tile_descriptor(int row_bytes) {
  const uint64_t mode = row_bytes == 128 ? 1 : row_bytes == 64 ? 2 : 3;
  return mode << 62 | uint64_t(8 * row_bytes / 16) << 32;
}

}  // namespace onnxfuse
