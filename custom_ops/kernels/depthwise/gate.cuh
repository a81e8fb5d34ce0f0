// The steps of a squeeze-excite gate in one block of kThreads, for up to kSamples samples.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "kernels/depthwise/gate.hpp"
#include "kernels/device/mma.cuh"
#include "kernels/device/vector.cuh"

namespace onnxfuse::excitation {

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

template <class T>
__device__ __forceinline__ void load_squeeze(const Gate& p, T* to, int first_channel) {
  load_matrix<T, 8>(to, p.depth, p.squeeze_runs,
                    static_cast<const T*>(p.squeeze.weights) + first_channel, p.channels, p.hidden,
                    p.channels - first_channel);
}

template <class T, int kRun>
__device__ __forceinline__ void load_excite(const Gate& p, T* to, int first_channel) {
  load_matrix<T, kRun>(to, p.outputs, p.excite_runs,
                       static_cast<const T*>(p.excite.weights) + first_channel * p.hidden, p.hidden,
                       p.channels - first_channel, p.hidden);
}

// Of both layers, one after the other.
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

// Zeroes the means and the hidden layer.
__device__ __forceinline__ void clear_vectors(const Gate& p, char* memory) {
#pragma unroll 1
  for (int i = p.means_offset + threadIdx.x * 16; i < p.parts_offset; i += kThreads * 16)
    *reinterpret_cast<uint4*>(memory + i) = {};
}

// Sixteen rows of a matrix times the eight samples' vectors. Sum i is for row lane / 4 + 8 * (i /
// 2) and sample lane % 4 * 2 + i % 2.
template <class T>
__device__ __forceinline__ void multiply(const T* rows, const T* vectors, int pitch, int length,
                                         float (&sums)[4]) {
  const int lane = threadIdx.x % 32;
#pragma unroll 4
  for (int k = 0; k < length; k += 16) {
    uint32_t a[4], b[2];
    load_matrices(rows + lane % 16 * pitch + k + lane / 16 * 8, a);
    load_matrices(vectors + lane % 8 * pitch + k + lane / 8 % 2 * 8, b);
    mma<T>(sums, a, b[0], b[1]);
  }
}

template <class T>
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

// One warp's part of sixteen hidden sums, over `length` channels of the slice, by [sample, row].
template <class T>
__device__ __forceinline__ void squeeze_rows(const Gate& p, const T* weights, const T* means,
                                             int row, int first, int length, float* part) {
  const int lane = threadIdx.x % 32, pitch = p.slice + kSkew;
  float sums[4] = {};
  multiply(weights + row * pitch + first, means + first, pitch, length, sums);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    part[(lane % 4 * 2 + i % 2) * p.depth + row + lane / 4 + i / 2 * 8] = sums[i];
}

// Adds up the parts of the hidden layer, in a fixed order, and activates it. `read(i, shares)`
// gives each part's sums i and i + 1.
template <class T, int kMostParts, class Read>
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

template <class T>
__device__ __forceinline__ void write_gate(const Gate& p, const T* weights, const T* hidden,
                                           const float* bias, int first_sample, int samples,
                                           int first_channel) {
  const int lane = threadIdx.x % 32, channels = p.channels - first_channel;
#pragma unroll 1
  for (int row = threadIdx.x / 32 * 16; row < min(p.outputs, channels); row += kWarps * 16) {
    float sums[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = bias[p.depth + row + lane / 4 + i / 2 * 8];
    multiply(weights + row * (p.depth + kSkew), hidden, p.depth + kSkew, p.depth, sums);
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
}

}  // namespace onnxfuse::excitation
