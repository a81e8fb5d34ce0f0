#include <cuda_pipeline_primitives.h>
#include <cute/arch/cluster_sm90.hpp>

#include "kernels/depthwise/sm90/excite.hpp"
#include "kernels/device/launch.cuh"
#include "kernels/device/mma.cuh"
#include "kernels/device/vector.cuh"

namespace onnxfuse::sm90_excite {
namespace {

// Copies a matrix to `rows` by `runs` pieces of shared memory, with zeros past its own size.
template <class T, int kRun>
__device__ __forceinline__ void load_matrix(T* to, int rows, const Divisor& runs, const T* from,
                                            int pitch, int present_rows, int present_columns) {
#pragma unroll 1
  for (int i = threadIdx.x; i < rows * runs.value(); i += kThreads) {
    int row = i;
    const int column = runs.peel(row) * kRun;
    T* target = to + i * kRun + row * kSkew;
    if (row >= present_rows || column >= present_columns)
      Vector<T, kRun>{}.store(target);
    else if constexpr (kRun == 1)
      *target = from[row * pitch + column];
    else
      __pipeline_memcpy_async(target, from + row * pitch + column, kRun * sizeof(T));
  }
}

// Sixteen rows of a matrix times the eight samples' vectors. Sum i is for row lane / 4 + 8 * (i /
// 2) and sample lane % 4 * 2 + i % 2.
template <class T>
__device__ __forceinline__ void multiply(const T* rows, const T* vectors, int length,
                                         float (&sums)[4]) {
  const int lane = threadIdx.x % 32, pitch = length + kSkew;
#pragma unroll 4
  for (int k = 0; k < length; k += 16) {
    uint32_t a[4], b[2];
    load_matrices(rows + lane % 16 * pitch + k + lane / 16 * 8, a);
    load_matrices(vectors + lane % 8 * pitch + k + lane / 8 % 2 * 8, b);
    mma<T>(sums, a, b[0], b[1]);
  }
}

template <class T>
__device__ __forceinline__ void gather_means(const Params& p, T* means, int first_sample,
                                             int samples, int first_channel) {
  constexpr int kAtOnce = 8;
  const int lanes = 1 << p.lane_shift, lane = threadIdx.x & (lanes - 1);
#pragma unroll 1
  for (int first = 0; first < samples * p.quads.value(); first += kThreads >> p.lane_shift) {
    int sample = first + (threadIdx.x >> p.lane_shift);
    const int column = p.quads.peel(sample) * 4;
    const int tiles = sample < samples && first_channel + column < p.channels ? p.tiles : 0;
    const float* from =
        p.sums + int64_t{first_sample + sample} * p.tiles * p.channels + first_channel + column;
    float sums[4] = {};
#pragma unroll 1
    for (int tile = lane; tile < tiles; tile += kAtOnce * lanes) {
      Vector<float, 4> parts[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        if (tile + i * lanes < tiles)
          parts[i] = Vector<float, 4>::load(from + int64_t{tile + i * lanes} * p.channels);
#pragma unroll
      for (int i = 0; i < 4 * kAtOnce; ++i) sums[i % 4] += parts[i / 4][i % 4];
    }
#pragma unroll 1
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(~0u, sum, distance);
    }
#pragma unroll
    for (float& sum : sums) sum *= p.inverse_area;
    if (lane == 0 && tiles > 0)
      Vector<T, 4>::from_floats(sums).store(means + sample * (p.slice + kSkew) + column);
  }
}

// Adds up the blocks' parts of the hidden layer, in a fixed order, and activates it.
template <class T>
__device__ __forceinline__ void finish_hidden(const Params& p, const float* parts,
                                              const float* bias, T* hidden, int samples) {
#pragma unroll 1
  for (int i = threadIdx.x; i < samples * p.hidden_pairs.value(); i += kThreads) {
    int sample = i;
    const int row = p.hidden_pairs.peel(sample) * 2;
    float2 shares[kMaxCluster] = {*reinterpret_cast<const float2*>(parts + 2 * i)};
    if (p.cluster_shift) {
#pragma unroll
      for (int rank = 0; rank < kMaxCluster; ++rank)
        if (rank < 1 << p.cluster_shift)
          shares[rank] =
              *static_cast<const float2*>(__cluster_map_shared_rank(parts + 2 * i, rank));
    }
    float values[2] = {bias[row], bias[row + 1]};
#pragma unroll
    for (const float2& share : shares) values[0] += share.x, values[1] += share.y;
    activate(p.first, values, [](int) { return 0.f; });
    if (row >= p.hidden) values[0] = 0;
    if (row + 1 >= p.hidden) values[1] = 0;
    Vector<T, 2>::from_floats(values).store(hidden + sample * (p.depth + kSkew) + row);
  }
}

// kRun elements of the second layer's weights move at once.
template <class T, int kRun>
__global__ __launch_bounds__(kThreads) void excite(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) char memory[];
  const auto at = [&](int offset) { return reinterpret_cast<T*>(memory + offset); };
  T *const means = at(p.means_offset), *const hidden = at(p.hidden_offset);
  float* const parts = reinterpret_cast<float*>(memory + p.parts_offset);
  float* const bias = reinterpret_cast<float*>(memory + p.bias_offset);  // of both layers
  const int lane = threadIdx.x % 32, first_row = threadIdx.x / 32 * 16;
  const int first_channel = (blockIdx.x & ((1 << p.cluster_shift) - 1)) * p.slice;
  const int first_sample = (blockIdx.x >> p.cluster_shift) * p.samples;
  const int samples = min(p.samples, p.batch - first_sample), channels = p.channels - first_channel;
  release_next_kernel();
  if (!p.constant_weights) wait_for_inputs();
  load_matrix<T, 8>(at(0), p.depth, p.squeeze_runs,
                    static_cast<const T*>(p.squeeze.weights) + first_channel, p.channels, p.hidden,
                    channels);
  load_matrix<T, kRun>(at(p.excite_offset), p.slice, p.excite_runs,
                       static_cast<const T*>(p.excite.weights) + first_channel * p.hidden, p.hidden,
                       channels, p.hidden);
#pragma unroll 1
  for (int i = threadIdx.x; i < p.depth + p.slice; i += kThreads) {
    const bool first = i < p.depth;
    const float* from = first ? p.squeeze.bias : p.excite.bias;
    const int index = first ? i : first_channel + i - p.depth;
    if (from && index < (first ? p.hidden : p.channels))
      __pipeline_memcpy_async(bias + i, from + index, sizeof(float));
    else
      bias[i] = 0;
  }
  __pipeline_commit();
#pragma unroll 1
  for (int i = p.means_offset + threadIdx.x * 16; i < p.parts_offset; i += kThreads * 16)
    *reinterpret_cast<uint4*>(memory + i) = {};
  __syncthreads();
  wait_for_inputs();

  gather_means(p, means, first_sample, samples, first_channel);
  __pipeline_wait_prior(0);
  __syncthreads();
#pragma unroll 1
  for (int row = first_row; row < p.depth; row += kWarps * 16) {
    float sums[4] = {};
    multiply(at(0) + row * (p.slice + kSkew), means, p.slice, sums);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      parts[(lane % 4 * 2 + i % 2) * p.depth + row + lane / 4 + i / 2 * 8] = sums[i];
  }
  p.cluster_shift ? cute::cluster_sync() : __syncthreads();
  finish_hidden(p, parts, bias, hidden, samples);
  if (p.cluster_shift) cute::cluster_arrive_relaxed();
  __syncthreads();
#pragma unroll 1
  for (int row = first_row; row < min(p.slice, channels); row += kWarps * 16) {
    float sums[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = bias[p.depth + row + lane / 4 + i / 2 * 8];
    multiply(at(p.excite_offset) + row * (p.depth + kSkew), hidden, p.depth, sums);
    activate(p.second, sums, [](int) { return 0.f; });
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int sample = lane % 4 * 2 + i % 2, channel = row + lane / 4 + i / 2 * 8;
      if (sample < samples && channel < channels)
        static_cast<T*>(
            p.gate)[int64_t{first_sample + sample} * p.channels + first_channel + channel] =
            T(sums[i]);
    }
  }
  if (p.cluster_shift) cute::cluster_wait();  // no block leaves while another may read its parts
}

}  // namespace

Function function_for(DataType type, int run) {
  return with_type(type, [&]<class T>(T) -> Function {
    if constexpr (sizeof(T) == 2)
      return run == 8 ? excite<T, 8> : run == 2 ? excite<T, 2> : excite<T, 1>;
    return nullptr;
  });
}

}  // namespace onnxfuse::sm90_excite
