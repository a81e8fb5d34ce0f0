#include <cute/arch/cluster_sm90.hpp>

#include "kernels/depthwise/gate.cuh"
#include "kernels/depthwise/sm90/excite.hpp"
#include "kernels/device/launch.cuh"
#include "kernels/device/mma.cuh"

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

// Sixteen rows of a matrix times the eight samples' vectors.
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

// kRun elements of the second layer's weights move at once.
template <class T, int kRun>
__global__ __launch_bounds__(kThreads) void excite(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) char memory[];
  const auto at = [&](int offset) { return reinterpret_cast<T*>(memory + offset); };
  T *const means = at(p.means_offset), *const hidden = at(p.hidden_offset);
  float* const parts = reinterpret_cast<float*>(memory + p.parts_offset);
  float* const bias = reinterpret_cast<float*>(memory + p.bias_offset);  // of both layers
  const int first_row = threadIdx.x / 32 * 16;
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
  load_biases<kThreads>(p, bias, first_channel);
  __pipeline_commit();
#pragma unroll 1
  for (int i = p.means_offset + threadIdx.x * 16; i < p.parts_offset; i += kThreads * 16)
    *reinterpret_cast<uint4*>(memory + i) = {};
  __syncthreads();
  wait_for_inputs();

  gather_means<kThreads>(p, means, first_sample, samples, first_channel);
  __pipeline_wait_prior(0);
  __syncthreads();
#pragma unroll 1
  for (int row = first_row; row < p.depth; row += kWarps * 16) {
    float sums[4] = {};
    multiply(at(0) + row * (p.slice + kSkew), means, p.slice, sums);
    store_part(p, row, sums, parts);
  }
  p.cluster_shift ? cute::cluster_sync() : __syncthreads();
  const auto read = [&](int i, float2(&shares)[kMaxCluster]) {
    shares[0] = *reinterpret_cast<const float2*>(parts + i);
    if (!p.cluster_shift) return;
#pragma unroll
    for (int rank = 0; rank < kMaxCluster; ++rank)
      if (rank < 1 << p.cluster_shift)
        shares[rank] = *static_cast<const float2*>(__cluster_map_shared_rank(parts + i, rank));
  };
  finish_hidden<kThreads>(p, read, bias, hidden, samples);
  if (p.cluster_shift) cute::cluster_arrive_relaxed();
  __syncthreads();
#pragma unroll 1
  for (int row = first_row; row < min(p.slice, channels); row += kWarps * 16) {
    const auto add_products = [&](float (&sums)[4]) {
      multiply(at(p.excite_offset) + row * (p.depth + kSkew), hidden, p.depth, sums);
    };
    write_gate<T>(p, add_products, bias, first_sample, samples, first_channel, row);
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
