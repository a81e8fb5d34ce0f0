// What the memory-bound kernels between convolutions share: access widths, limits and grids.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <type_traits>

#include "core/data_type.hpp"
#include "kernels/device/launch.cuh"
#include "kernels/device/launch.hpp"
#include "kernels/memory/limits.hpp"

namespace onnxfuse::elementwise {

// Every kernel also states a minimum of resident blocks. Without one the compiler aims for full
// occupancy, and saves registers by waiting for each load before it issues the next.
inline constexpr int kMaxThreads = 256;

// The widest access, up to 16 bytes, that is aligned at `addresses` plus any multiple of `pitch`.
inline int access_bytes(int64_t pitch, std::initializer_list<const void*> addresses) {
  uintptr_t bits = uintptr_t(pitch) | 16;
  for (const void* address : addresses) bits |= reinterpret_cast<uintptr_t>(address);
  return int(bits & -bits);
}

template <int N> using Constant = std::integral_constant<int, N>;

// Calls `function(T{}, Constant<V>{})`, where V elements fill 16 bytes or else number 2 or 1,
// whichever is the most that fit in `bytes`.
template <class Function> auto with_vector(DataType type, int bytes, Function function) {
  return with_type(type, [&](auto element) {
    constexpr int kSize = sizeof(element);
    if (bytes == 16) return function(element, Constant<16 / kSize>{});
    if (bytes >= 2 * kSize) return function(element, Constant<2>{});
    return function(element, Constant<1>{});
  });
}

// With more items than can be resident at once, each thread should take several, so that enough
// loads are in flight to cover the memory's latency.
inline bool is_large(int64_t items, const Device& device) {
  return items > int64_t{1024} * device.multiprocessors;
}

// One thread per item, in blocks small enough that a short job still spreads over the GPU.
inline LaunchShape cover(int64_t items, const Device& device, bool backwards = false) {
  int threads = kMaxThreads;
  while (threads > 64 && items < int64_t{threads} * device.multiprocessors) threads /= 2;
  return {.grid = unsigned(ceil_div<int64_t>(items, threads)),
          .block = unsigned(threads),
          .backwards = backwards};
}

// Unsigned, because the last block may reach past 2^31.
__device__ __forceinline__ unsigned item_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

// The same, for a launch that may go `backwards`.
__device__ __forceinline__ unsigned block_index(bool backwards) {
  return backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
}
__device__ __forceinline__ unsigned item_index(bool backwards) {
  return block_index(backwards) * blockDim.x + threadIdx.x;
}

// wait_for_inputs(), but only once `indices`, which are never negative, have been worked out. The
// assembler moves a wait to the top of its basic block, which would leave the arithmetic and the
// first reads of the kernel's parameters to add to the latency. It cannot move it past a test.
template <class... Indices> __device__ __forceinline__ void wait_knowing(Indices... indices) {
  if ((int(indices) | ...) < 0) __trap();
  wait_for_inputs();
}

}  // namespace onnxfuse::elementwise
