// The kernel of stem.hpp. Each family supplies its Products (sm80/ and sm90/products.cuh).
#pragma once

#include "kernels/device/launch.cuh"
#include "kernels/device/mma.cuh"
#include "kernels/device/sm90/shared_layout.hpp"
#include "kernels/epilogue/accumulator.cuh"
#include "kernels/stem/stem.hpp"

namespace onnxfuse::stem {

template <class T> __device__ __forceinline__ uint32_t make_word(float low, float high) {
  if constexpr (sizeof(T) == 4)
    return round_to_tf32(low);
  else
    return pack_pair<T>(low, high);
}

// Writes the weights as one swizzled tile of 32-byte rows per product, and each word's offset in
// the input tile, which is -1 past the last word.
template <class T, int kColumns>
__device__ __forceinline__ void arrange_weights(const Params& p, char* tiles, int* offsets) {
  constexpr int kPerWord = 4 / sizeof(T), kAtOnce = kColumns / 16;
  const int first = blockIdx.y * kColumns, filters = min(kColumns, p.out.filters - first);
  const int length = p.words / p.channel_words.value() * p.channels;
  const T* weights = static_cast<const T*>(p.weights) + first * length;
  for (int i = threadIdx.x * 32 / sizeof(T); i < filters * length; i += kThreads * 32 / sizeof(T))
    asm volatile("prefetch.global.L1 [%0];" ::"l"(weights + i));
#pragma unroll 4
  for (int word = threadIdx.x % 8; word < p.products * 8; word += 8) {
    int plane = word;
    const int s = p.kernel[2].peel(plane), r = p.kernel[1].peel(plane);
    int t = plane;
    const int channel = p.channel_words.peel(t) * kPerWord;
    const int tap = (t * p.kernel[1].value() + r) * p.kernel[2].value() + s;
    const bool exists = word < p.words;
    if (threadIdx.x < 8)  // words q and q + 4 of a product lie side by side
      offsets[word / 8 * 8 + word % 4 * 2 + word % 8 / 4] =
          exists ? 4 * (plane * p.plane_words + r * p.dilation[1] * p.tile_width.value() +
                        s * p.dilation[2])
                 : -1;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int filter = i * 16 + threadIdx.x / 8;
      const T* from = weights + filter * length + tap * p.channels + channel;
      const bool used = exists && filter < filters;
      const float low = used ? float(from[0]) : 0.f;
      const float high = kPerWord == 2 && used && channel + 1 < p.channels ? float(from[1]) : 0.f;
      const int row = word / 8 * kColumns + Accumulator<T, 1, kColumns>::column_of(filter);
      *reinterpret_cast<uint32_t*>(tiles + swizzled(row * 32 + word % 8 * 4, 32)) =
          make_word<T>(low, high);
    }
  }
}

// Copies the input that a tile reads, four channels of kAtOnce pixels at a time.
template <class T, class Input>
__device__ __forceinline__ void load_tile(const Params& p, uint32_t* tile, int sample, int z,
                                          int top, int left) {
  constexpr int kPerWord = 4 / sizeof(T), kAtOnce = 7;
  const int pixels = p.plane_words;
  const Input* image = static_cast<const Input*>(p.input) + sample * p.sample_stride;
#pragma unroll 1
  for (int t = 0; t < p.kernel[0].value(); ++t) {
    const int d = z * p.stride[0] - p.pad[0] + t * p.dilation[0];
    const int height = unsigned(d) < p.input_size[0] ? p.input_size[1] : 0;
#pragma unroll 1
    for (int channel = 0; channel < p.channels; channel += 4) {
      uint32_t* planes = tile + (t * p.channel_words.value() + channel / kPerWord) * p.plane_words;
#pragma unroll 1
      for (int first = opaque(threadIdx.x); first < pixels; first += kAtOnce * kThreads) {
        Input values[kAtOnce][4];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          int y = first + i * kThreads;
          const bool in_tile = y < pixels;
          const int x = p.tile_width.peel(y) + left;
          y += top;
          const bool inside = in_tile && unsigned(y) < height && unsigned(x) < p.input_size[2];
          const int at = ((d * height + y) * p.input_size[2] + x) * p.pixel_stride;
#pragma unroll
          for (int c = 0; c < 4; ++c)
            values[i][c] = inside && channel + c < p.channels
                               ? image[at + (channel + c) * p.channel_stride]
                               : Input{};
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
#pragma unroll
          for (int c = 0; c < 4; c += kPerWord) {
            uint32_t word;
            if constexpr (sizeof(Input) == 2)
              word = values[i][c] | uint32_t(values[i][c + 1]) << 16;
            else
              word = make_word<T>(values[i][c], values[i][c + kPerWord - 1]);
            if (first + i * kThreads < pixels && channel + c < p.channels)
              planes[c / kPerWord * p.plane_words + first + i * kThreads] = word;
          }
        }
      }
    }
  }
}

template <class T, int kTilesM, int kColumns, class Products, int kBlocks>
__global__ __launch_bounds__(kThreads, kBlocks) void conv(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  int* const offsets = reinterpret_cast<int*>(memory + p.products * kColumns * 32);
  uint32_t* const tile = reinterpret_cast<uint32_t*>(offsets + p.products * 8);
  release_next_kernel();
  if (!p.constant_weights) wait_for_inputs();
  arrange_weights<T, kColumns>(p, memory, offsets);
  Products::publish_weights();
  wait_for_inputs();

  const int first_row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  const auto x_of = [&](int i) {
    return (first_row + i / 2 * 64 + i % 2 * 8) & ((1 << p.width_shift) - 1);
  };
  const auto y_of = [&](int i) { return (first_row + i / 2 * 64 + i % 2 * 8) >> p.width_shift; };
  const Products products(memory);
#pragma unroll 1
  for (int index = blockIdx.x; index < p.tiles; index += gridDim.x) {
    int sample = index;
    const int left = p.tiles_x.peel(sample) << p.width_shift;
    const int top = p.tiles_y.peel(sample) * (kTilesM * 64 >> p.width_shift);
    const int slice = sample, z = p.out.extents[0].peel(sample);
    const int input_top = top * p.stride[1] - p.pad[1], input_left = left * p.stride[2] - p.pad[2];
    if (index != blockIdx.x) __syncthreads();
    if (sizeof(T) == 4 || p.float_input)
      load_tile<T, float>(p, tile, sample, z, input_top, input_left);
    else if constexpr (sizeof(T) == 2)
      load_tile<T, uint16_t>(p, tile, sample, z, input_top, input_left);

    Accumulator<T, kTilesM, kColumns> accumulator;
    accumulator.start(blockIdx.y * kColumns, p.out.filters, p.out.bias);
    const char* corners[2 * kTilesM];
#pragma unroll
    for (int i = 0; i < 2 * kTilesM; ++i)
      corners[i] = reinterpret_cast<const char*>(
          tile + y_of(i) * p.stride[1] * p.tile_width.value() + x_of(i) * p.stride[2]);
    __syncthreads();

    Products::pin(accumulator.sums);
#pragma unroll 1
    for (int product = 0; product < p.products; ++product) {
      const int2 pair = reinterpret_cast<const int2*>(offsets)[product * 4 + threadIdx.x % 4];
      uint32_t a[kTilesM][4];
#pragma unroll
      for (int i = 0; i < 4 * kTilesM; ++i) {
        const int offset = i % 4 < 2 ? pair.x : pair.y;
        a[i / 4][i % 4] =
            offset < 0 ? 0
                       : *reinterpret_cast<const uint32_t*>(corners[i / 4 * 2 + i % 2] + offset);
      }
      products.add(accumulator.sums, a, product);
    }
    Products::pin(accumulator.sums);

    const int width = p.out.extents[2].value(), height = p.out.extents[1].value();
#pragma unroll
    for (int i = 0; i < 2 * kTilesM; ++i) {
      const int x = left + x_of(i), y = top + y_of(i);
      accumulator.pixels[i] = x < width && y < height ? (slice * height + y) * width + x : -1;
    }
    accumulator.template store<16>(p.out);
  }
}

template <class T, int kTilesM, int kColumns, class Products, int kBlocks = 4>
void add_kernel(KernelTable& table) {
  add_variant(table, {Products::kFamily, kDataTypeOf<T>, 64 * kTilesM, kColumns, kBlocks,
                      conv<T, kTilesM, kColumns, Products, kBlocks>});
}

}  // namespace onnxfuse::stem
