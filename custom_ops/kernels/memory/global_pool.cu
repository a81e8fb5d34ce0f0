// GlobalPool in one launch, without atomics, so that the order of every sum is fixed.
//
// A block reduces a slice of channels of one sample. Its threads form rows of `lanes` vectors, and
// the rows share out the pixels. On Hopper the blocks of a cluster share them out as well, and
// their sums meet in the first block's shared memory.
#include <algorithm>
#include <bit>

#include "core/family.hpp"
#include "kernels/device/divisor.hpp"
#include "kernels/memory/elementwise.cuh"
#include "kernels/memory/pool_accumulator.cuh"

namespace onnxfuse {
namespace global_pooling {

using namespace elementwise;

constexpr int kMaxBlock = 1024, kMaxCluster = 8;
constexpr int kMaxSlice = 64;  // channels per block
constexpr int kTogether = 8;   // loads in flight per thread

template <class T> struct Arguments {
  const T* x;
  T* y;
  int area, channels;
  int lane_bits, cluster_bits;
  Divisor slices;
};

// Returns, in the cluster's first block, the value pooled over the same thread of all blocks.
// Every thread must call it, after an arrival at the cluster's barrier.
template <PoolMode kMode> __device__ float pool_across_cluster(float value, int part, int parts) {
#if __CUDA_ARCH__ >= 900
  __shared__ float shares[kMaxCluster][kMaxSlice];
  __cluster_barrier_wait();  // the first block has started, so its shared memory exists
  if (threadIdx.x < kMaxSlice)
    *static_cast<float*>(__cluster_map_shared_rank(&shares[part][threadIdx.x], 0)) = value;
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
  if (part == 0 && threadIdx.x < kMaxSlice)
    for (int other = 1; other < parts; ++other)
      value = pool_step(kMode, value, shares[other][threadIdx.x]);
#endif
  return value;
}

template <class T, int V, PoolMode kMode>
__global__ void __launch_bounds__(kMaxBlock, 1)
    global_pool_kernel(const __grid_constant__ Arguments<T> a) {
  if constexpr (!kHasType<T>) return absent();
  __shared__ float by_warp[kMaxBlock / 32][kMaxSlice];
  release_next_kernel();
  const int lanes = 1 << a.lane_bits, parts = 1 << a.cluster_bits;
#if __CUDA_ARCH__ >= 900
  if (parts > 1) __cluster_barrier_arrive_relaxed();
#endif
  const int thread = threadIdx.x, lane = thread & (lanes - 1), part = blockIdx.x & (parts - 1);
  int sample = int(blockIdx.x >> a.cluster_bits);
  const int first_channel = a.slices.peel(sample) * lanes * V, channel = first_channel + lane * V;
  const unsigned rows = blockDim.x >> a.lane_bits, step = rows * parts;
  const unsigned end = channel < a.channels ? a.area : 0;
  const T* x = a.x + sample * a.area * a.channels + channel;
  wait_knowing(sample, end, step);

  PoolAccumulator<T, V, kMode> pooled;
#pragma unroll 1
  for (unsigned first = part * rows + (thread >> a.lane_bits); first < end;
       first += kTogether * step) {
    Vector<T, V> taps[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const unsigned pixel = first + i * step;
      taps[i] = pooled.neutral();
      if (pixel < end) taps[i] = Vector<T, V>::load(x + pixel * a.channels);
    }
    pooled.add(taps);
  }

#pragma unroll 1
  for (int distance = lanes; distance < 32; distance *= 2) {
#pragma unroll
    for (float& value : pooled.values)
      value = pool_step(kMode, value, __shfl_xor_sync(~0u, value, distance));
  }
  if (thread % 32 < lanes) {
#pragma unroll
    for (int i = 0; i < V; ++i) by_warp[thread / 32][lane * V + i] = pooled.values[i];
  }
  __syncthreads();

  // From here on, a thread has one channel.
  const bool has_channel = thread < lanes * V && thread < a.channels - first_channel;
  float value = pool_start(kMode);
  if (has_channel) {
#pragma unroll 8
    for (int warp = 0; warp < blockDim.x / 32; ++warp)
      value = pool_step(kMode, value, by_warp[warp][thread]);
  }
  if (parts > 1) value = pool_across_cluster<kMode>(value, part, parts);
  if (kMode == PoolMode::kAverage) value /= float(a.area);
  if (has_channel && part == 0) a.y[sample * a.channels + first_channel + thread] = T(value);
}

struct Division {
  int lanes, threads, cluster;
  int64_t slices;
};

// A block reads whole 128-byte lines unless that leaves multiprocessors idle, and then as little as
// one 32-byte sector. A cluster's barriers are not free, so one is formed only where a block would
// have more than kBlockBytes to read.
Division divide(const GlobalPool& pool, int width, const Device& device) {
  constexpr int64_t kBlockBytes = 48 * 1024;
  const int64_t vectors = pool.channels / width, vector_bytes = width * size_of(pool.type);
  int64_t lanes = std::min<int64_t>(
      {int64_t(std::bit_ceil(uint64_t(vectors))), 32, kMaxSlice / width, 128 / vector_bytes});
  int64_t cluster = 1;
  const auto blocks = [&] { return pool.batch * ceil_div(vectors, lanes) * cluster; };
  const auto block_pixels = [&] { return ceil_div(pool.area, cluster); };
  const auto block_bytes = [&] { return block_pixels() * lanes * vector_bytes; };
  const int64_t max_cluster =
      abilities_of(family_of(device)).has(Ability::kClusters) ? kMaxCluster : 1;
  while (lanes * vector_bytes > 32 && block_bytes() > 8 * 1024 &&
         blocks() * std::min(ceil_div(block_bytes(), kBlockBytes), max_cluster) <
             device.multiprocessors)
    lanes /= 2;
  while (cluster < max_cluster && blocks() < 2 * device.multiprocessors &&
         block_bytes() > kBlockBytes)
    cluster *= 2;

  // Enough threads for all loads to be in flight at once, as long as every block stays resident.
  int64_t threads = kMaxSlice;
  while (threads < kMaxBlock && threads * kTogether < block_pixels() * lanes &&
         (threads < 256 || 2 * threads * blocks() <= int64_t{kMaxBlock} * device.multiprocessors))
    threads *= 2;
  return {int(lanes), int(threads), int(cluster), ceil_div(vectors, lanes)};
}

template <class T, int V>
const char* launch_global_pool(const GlobalPool& pool, const Device& device, cudaStream_t stream) {
  const Division division = divide(pool, V, device);
  const Arguments<T> a{static_cast<const T*>(pool.input),
                       static_cast<T*>(pool.output),
                       int(pool.area),
                       int(pool.channels),
                       std::countr_zero(unsigned(division.lanes)),
                       std::countr_zero(unsigned(division.cluster)),
                       Divisor(division.slices)};
  const unsigned blocks = unsigned(pool.batch * division.slices * division.cluster);
  launch(pool.mode == PoolMode::kMax ? global_pool_kernel<T, V, PoolMode::kMax>
                                     : global_pool_kernel<T, V, PoolMode::kAverage>,
         {dim3(blocks), dim3(division.threads), 0, division.cluster}, device, stream, a);
  return division.cluster > 1 ? "global_pool_cluster" : "global_pool";
}

}  // namespace global_pooling

const char* run_on_gpu(const GlobalPool& pool, const Device& device, cudaStream_t stream) {
  using namespace global_pooling;
  require_countable(pool.batch * pool.area * pool.channels);
  const int bytes = access_bytes(pool.channels * size_of(pool.type), {pool.input});
  return with_vector(pool.type, bytes, [&](auto value, auto width) {
    return launch_global_pool<decltype(value), decltype(width)::value>(pool, device, stream);
  });
}

}  // namespace onnxfuse
