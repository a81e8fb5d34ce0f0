// The steps of a squeeze-excite gate in one block, for up to kSamples samples.
//
// A warp multiplies sixteen rows of a layer by the samples' vectors. Its sum i is for row
// lane / 4 + i / 2 * 8 and sample lane % 4 * 2 + i % 2.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "kernels/depthwise/gate.hpp"
#include "kernels/device/vector.cuh"

namespace onnxfuse::excitation {

// Of both layers, one after the other.
template <int kThreads>
__device__ __forceinline__ void load_biases(const Gate& p, float* bias, int first_channel) {
#pragma unroll 1
  for (int i = threadIdx.x; i < p.depth + p.outputs; i += kThreads) {
    const bool first = i < p.depth;
    const float* from = first ? p.squeeze.bias : p.excite.bias;
    const int index = first ? i : first_channel + i - p.depth;
    if (from && index < (first ? p.hidden : p.channels))
      __pipeline_memcpy_async(bias + i, from + index, sizeof(float));
    else
      bias[i] = 0;
  }
}

template <int kThreads, class T>
__device__ __forceinline__ void gather_means(const Gate& p, T* means, int first_sample, int samples,
                                             int first_channel) {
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

// Stores a warp's part of the sixteen hidden sums from `row` on, by [sample, row].
__device__ __forceinline__ void store_part(const Gate& p, int row, const float (&sums)[4],
                                           float* part) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    part[(lane % 4 * 2 + i % 2) * p.depth + row + lane / 4 + i / 2 * 8] = sums[i];
}

// Adds up the parts of the hidden layer, in a fixed order, and activates it. `read(i, shares)`
// gives each part's sums i and i + 1.
template <int kThreads, class T, class Read>
__device__ __forceinline__ void finish_hidden(const Gate& p, Read read, const float* bias,
                                              T* hidden, int samples) {
#pragma unroll 1
  for (int i = threadIdx.x; i < samples * p.hidden_pairs.value(); i += kThreads) {
    int sample = i;
    const int row = p.hidden_pairs.peel(sample) * 2;
    float2 shares[kMostParts] = {};
    read(2 * i, shares);
    float values[2] = {bias[row], bias[row + 1]};
#pragma unroll
    for (const float2& share : shares) values[0] += share.x, values[1] += share.y;
    activate(p.first, values, [](int) { return 0.f; });
    if (row >= p.hidden) values[0] = 0;
    if (row + 1 >= p.hidden) values[1] = 0;
    Vector<T, 2>::from_floats(values).store(hidden + sample * (p.depth + kSkew) + row);
  }
}

// Finishes sixteen of the block's outputs from `row` on. `multiply(sums)` adds their products.
template <class T, class Multiply>
__device__ __forceinline__ void write_gate(const Gate& p, Multiply multiply, const float* bias,
                                           int first_sample, int samples, int first_channel,
                                           int row) {
  const int lane = threadIdx.x % 32;
  float sums[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = bias[p.depth + row + lane / 4 + i / 2 * 8];
  multiply(sums);
  activate(p.second, sums, [](int) { return 0.f; });
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int sample = lane % 4 * 2 + i % 2, channel = first_channel + row + lane / 4 + i / 2 * 8;
    if (sample < samples && channel < p.channels)
      static_cast<T*>(p.gate)[int64_t{first_sample + sample} * p.channels + channel] = T(sums[i]);
  }
}

// With straight code for the usual kinds. Without kAny there is none for the others.
template <bool kAny, ActivationKind... kUsual, int N>
__device__ __forceinline__ void activate_as(const Activation& activation, float (&values)[N]) {
  const auto apply = [&](ActivationKind kind) {
    activate({kind, activation.alpha, activation.beta}, values, [](int) { return 0.f; });
    return true;
  };
  if (!((activation.kind == kUsual && apply(kUsual)) || ...) && kAny) [[unlikely]]
    apply(activation.kind);
}

template <bool kAny = true, int N>
__device__ __forceinline__ void activate_hidden(const Gate& p, float (&values)[N]) {
  activate_as<kAny, kUsualHidden[0], kUsualHidden[1]>(p.first, values);
}

template <bool kAny = true, int N>
__device__ __forceinline__ void activate_gate(const Gate& p, float (&values)[N]) {
  activate_as<kAny, kUsualGates[0], kUsualGates[1]>(p.second, values);
}

}  // namespace onnxfuse::excitation
