#include "kernels/depthwise/gate.cuh"
#include "kernels/depthwise/sm80/excite.hpp"
#include "kernels/device/launch.cuh"

namespace onnxfuse::sm80_excite {
namespace {

template <class T>
__global__ __launch_bounds__(kThreads) void excite(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) char memory[];
  const auto at = [&](int offset) { return reinterpret_cast<T*>(memory + offset); };
  T *const means = at(p.means_offset), *const hidden = at(p.hidden_offset);
  float* const bias = reinterpret_cast<float*>(memory + p.bias_offset);
  const bool whole = p.squeezes && p.excites;
  int group = blockIdx.x;
  const int slice = p.slices.peel(group), first_output = slice * p.outputs;
  const int first_channel = whole ? 0 : first_output;
  const int first_sample = group * p.samples, samples = min(p.samples, p.batch - first_sample);
  const int part_size = kSamples * p.depth;
  float* const parts = whole ? reinterpret_cast<float*>(memory + p.parts_offset)
                             : p.shared_parts + int64_t{group} * p.parts * part_size;
  release_next_kernel();
  if (!p.constant_weights) wait_for_inputs();
  if (p.squeezes) load_squeeze(p, at(0), first_channel);
  if (p.excites) {
    if (p.run() == 8)
      load_excite<T, 8>(p, at(p.excite_offset), first_output);
    else if (p.run() == 2)
      load_excite<T, 2>(p, at(p.excite_offset), first_output);
    else
      load_excite<T, 1>(p, at(p.excite_offset), first_output);
    load_biases(p, bias, first_output);
  }
  __pipeline_commit();
  clear_vectors(p, memory);
  __syncthreads();
  wait_for_inputs();

  if (p.squeezes) gather_means(p, means, first_sample, samples, first_channel);
  __pipeline_wait_prior(0);
  __syncthreads();
  if (p.squeezes) {
    // In a single launch it is the warps that take a part each.
    const int own_parts = whole ? p.parts : 1, warp = threadIdx.x / 32;
    const int part = warp & (own_parts - 1), first = part * p.part_channels;
    const int shift = __ffs(own_parts) - 1;
#pragma unroll 1
    for (int row = (warp >> shift) * 16; row < p.depth; row += kWarps * 16 >> shift)
      squeeze_rows(p, at(0), means, row, first, min(p.part_channels, p.slice - first),
                   parts + (whole ? part : slice) * part_size);
    if (!whole) return;
    __syncthreads();
  }
  const auto read = [&](int i, float2(&shares)[kMostParts]) {
#pragma unroll
    for (int part = 0; part < kMostParts; ++part)
      if (part < p.parts)
        shares[part] = *reinterpret_cast<const float2*>(parts + part * part_size + i);
  };
  finish_hidden<T, kMostParts>(p, read, bias, hidden, samples);
  __syncthreads();
  write_gate(p, at(p.excite_offset), hidden, bias, first_sample, samples, first_output);
}

}  // namespace

Function function_for(DataType type) {
  return type == DataType::kFloat16 ? excite<__half> : excite<__nv_bfloat16>;
}

}  // namespace onnxfuse::sm80_excite
