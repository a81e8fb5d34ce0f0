#include <cute/arch/cluster_sm90.hpp>

#include "kernels/depthwise/gate.cuh"
#include "kernels/depthwise/sm90/excite.hpp"
#include "kernels/device/launch.cuh"

namespace onnxfuse::sm90_excite {
namespace {

// kRun elements of the second layer's weights move at once.
template <class T, int kRun>
__global__ __launch_bounds__(kThreads) void excite(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) char memory[];
  const auto at = [&](int offset) { return reinterpret_cast<T*>(memory + offset); };
  T *const means = at(p.means_offset), *const hidden = at(p.hidden_offset);
  float* const parts = reinterpret_cast<float*>(memory + p.parts_offset);
  float* const bias = reinterpret_cast<float*>(memory + p.bias_offset);  // of both layers
  const int first_channel = (blockIdx.x & ((1 << p.cluster_shift) - 1)) * p.slice;
  const int first_sample = (blockIdx.x >> p.cluster_shift) * p.samples;
  const int samples = min(p.samples, p.batch - first_sample);
  release_next_kernel();
  if (!p.constant_weights) wait_for_inputs();
  load_squeeze(p, at(0), first_channel);
  load_excite<T, kRun>(p, at(p.excite_offset), first_channel);
  load_biases(p, bias, first_channel);
  __pipeline_commit();
  clear_vectors(p, memory);
  __syncthreads();
  wait_for_inputs();

  gather_means(p, means, first_sample, samples, first_channel);
  __pipeline_wait_prior(0);
  __syncthreads();
#pragma unroll 1
  for (int row = threadIdx.x / 32 * 16; row < p.depth; row += kWarps * 16)
    squeeze_rows(p, at(0), means, row, 0, p.slice, parts);
  p.cluster_shift ? cute::cluster_sync() : __syncthreads();
  const auto read = [&](int i, float2(&shares)[kMaxCluster]) {
    shares[0] = *reinterpret_cast<const float2*>(parts + i);
    if (!p.cluster_shift) return;
#pragma unroll
    for (int rank = 0; rank < kMaxCluster; ++rank)
      if (rank < 1 << p.cluster_shift)
        shares[rank] = *static_cast<const float2*>(__cluster_map_shared_rank(parts + i, rank));
  };
  finish_hidden<T, kMaxCluster>(p, read, bias, hidden, samples);
  if (p.cluster_shift) cute::cluster_arrive_relaxed();
  __syncthreads();
  write_gate(p, at(p.excite_offset), hidden, bias, first_sample, samples, first_channel);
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
