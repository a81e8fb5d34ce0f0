// The 1x1 convolution that feeds the tensor-core depthwise kernel without leaving the chip.
//
// Each warpgroup makes 32 channels of the tile's input, margin included, where TMA would otherwise
// have put them.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "kernels/sm90_depthwise_params.cuh"
#include "kernels/sm90_wgmma.cuh"

namespace onnxfuse::sm90_depthwise {

// Copies every chunk of the narrow input that a tile reads to the start of shared memory.
__device__ __forceinline__ void fetch_narrow_input(const Params& p, char* memory, Barrier& full,
                                                   int left, int top, int sample) {
  const Expand& e = p.expand;
#pragma unroll 1
  for (int chunk = 0; chunk < e.chunks; ++chunk)
    cute::SM90_TMA_LOAD_4D::copy(&p.input, word_of(full), kEvictNormal,
                                 memory + chunk * e.input_chunk_bytes, chunk * e.row_bytes / 2,
                                 left, top, sample);
}

__device__ __forceinline__ void fetch_expand_weights(const Expand& e, char* memory, Barrier& full,
                                                     int first_channel) {
  full.arrive_and_expect_tx(e.chunks * e.weight_chunk_bytes);
#pragma unroll 1
  for (int chunk = 0; chunk < e.chunks; ++chunk)
    cute::SM90_TMA_LOAD_2D::copy(&e.weights, word_of(full), kEvictNormal,
                                 memory + e.weights_offset + chunk * e.weight_chunk_bytes,
                                 chunk * e.row_bytes / 2, first_channel);
}

// The depthwise padding is zero, not the expansion of zero. A warp clears the pixels that it wrote.
__device__ __forceinline__ void clear_padding(const Params& p, char* stage, int left, int top) {
  const Expand& e = p.expand;
  if (min(left, top) >= 0 && left + p.box_width <= e.width && top + p.box_height <= e.height)
    return;
  __syncwarp();
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int pixel = threadIdx.x % 128 / 32 * 16 + lane / 16 * 64 + lane % 16; pixel < p.box_pixels;
       pixel += 128) {
    int rest = pixel;
    const unsigned x = e.box_width.peel(rest) + left, y = e.box_height.peel(rest) + top;
    if (x < e.width && y < e.height) continue;
    const int first = swizzled(pixel * p.row_bytes + threadIdx.x / 128 * 64, p.row_bytes);
#pragma unroll
    for (int i = 0; i < 4; ++i) *reinterpret_cast<uint4*>(stage + (first ^ i * 16)) = {};
  }
}

// `first_channel` is this warpgroup's.
template <class T>
__device__ __forceinline__ void expand(const Params& p, const char* memory, char* stage,
                                       int first_channel) {
  const Expand& e = p.expand;
  const int lane = threadIdx.x % 32, warp_row = threadIdx.x % 128 / 32 * 16;
  float2 bias[4] = {};
#pragma unroll
  for (int j = 0; j < 4; ++j)
    if (const int channel = first_channel + j * 8 + lane % 4 * 2; e.bias && channel < p.out.filters)
      bias[j] = *reinterpret_cast<const float2*>(e.bias + channel);
  const uint64_t layout = tile_descriptor(e.row_bytes);
  const uint32_t inputs = cute::cast_smem_ptr_to_uint(memory) / 16;
  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0), per_chunk = e.row_bytes / 32;
  const uint32_t weights = inputs + (e.weights_offset + group * 32 * e.row_bytes) / 16;
  // Steps of 64 pixels leave the swizzle as it is.
  int to =
      swizzled((warp_row + lane % 16) * p.row_bytes + group * 64 + lane / 16 * 16, p.row_bytes);
#pragma unroll 1
  for (int first = 0; first < p.box_pixels; first += 64, to += 64 * p.row_bytes) {
    float sums[1][16];
#pragma unroll
    for (int i = 0; i < 16; ++i) sums[0][i] = i % 2 ? bias[i / 4].y : bias[i / 4].x;
    pin_registers(sums);
    uint32_t a = inputs + first * e.row_bytes / 16, b = weights;
#pragma unroll 1
    for (int product = 0, k = 0; product < e.products; ++product) {
      cute::warpgroup_arrive();
      Wgmma<T, 32>::from_shared(sums[0], layout | (a + 2 * k), layout | (b + 2 * k));
      cute::warpgroup_commit_batch();
      if (++k == per_chunk) k = 0, a += e.input_chunk_bytes >> 4, b += e.weight_chunk_bytes >> 4;
    }
    cute::warpgroup_wait<0>();
    pin_registers(sums);
    if (first + warp_row >= p.box_pixels) continue;
    uint32_t pairs[8];
    const auto pack = [&](auto round) {
#pragma unroll
      for (int i = 0; i < 8; ++i) pairs[i] = round(sums[0][2 * i], sums[0][2 * i + 1]);
    };
    if (!e.activation.is_clamp()) {
      activate(e.activation, sums[0], [](int) { return 0.f; });
      pack([](float x, float y) { return pack_pair<T>(x, y); });
    } else if (e.clamp.is_relu()) {
      pack([](float x, float y) { return pack_relu_pair<T>(x, y); });
    } else {
      pack([&](float x, float y) { return e.clamp.pack<T>(x, y); });
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      cute::SM90_U32x4_STSM_N::copy(pairs[4 * half], pairs[4 * half + 1], pairs[4 * half + 2],
                                    pairs[4 * half + 3],
                                    *reinterpret_cast<cute::uint128_t*>(stage + (to ^ half * 32)));
  }
}

}  // namespace onnxfuse::sm90_depthwise
