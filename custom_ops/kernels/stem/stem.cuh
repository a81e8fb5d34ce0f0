// The kernel of stem.hpp. Each family supplies its Products (sm80/ and sm90/products.cuh).
#pragma once

#include "kernels/device/address.cuh"
#include "kernels/device/launch.cuh"
#include "kernels/device/mma.cuh"
#include "kernels/device/sm90/shared_layout.hpp"
#include "kernels/epilogue/accumulator.cuh"
#include "kernels/epilogue/moments.cuh"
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
  const int length = p.words / p.planes * p.channels;
  const T* weights = static_cast<const T*>(p.weights) + first * length;
  for (int i = threadIdx.x * 32 / sizeof(T); i < filters * length; i += kThreads * 32 / sizeof(T))
    asm volatile("prefetch.global.L1 [%0];" ::"l"(weights + i));
#pragma unroll 2
  for (int word = threadIdx.x % 8; word < p.products * 8; word += 8) {
    int plane = word;
    const int s = p.source.kernel[2].peel(plane), r = p.source.kernel[1].peel(plane);
    const int t = p.source.kernel[0].peel(plane), channel = plane * kPerWord;
    const int tap = (t * p.source.kernel[1].value() + r) * p.source.kernel[2].value() + s;
    const bool exists = word < p.words;
    if (threadIdx.x < 8)  // words q and q + 4 of a product lie side by side
      offsets[word / 8 * 8 + word % 4 * 2 + word % 8 / 4] =
          exists
              ? 4 * (plane * p.plane_words +
                     (t * p.tile_height.value() + r * p.source.dilation[1]) * p.tile_width.value() +
                     s * p.source.dilation[2])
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

// Writes what each column of a tile adds to a pixel's place in its sample, and then each row.
__device__ __forceinline__ void find_lines(const Params& p, int* lines, const int (&corner)[3]) {
  const Source& in = p.source;
#pragma unroll 1
  for (int i = threadIdx.x; i < p.lines; i += kThreads) {
    int slice = i - p.tile_width.value();
    if (slice < 0) {
      lines[i] = in.offset_along(2, corner[2] + i);
    } else {
      const int row = p.tile_height.peel(slice);
      lines[i] = max(in.offset_along(1, corner[1] + row) +
                         in.offset_along(0, corner[0] + slice * in.dilation[0]),
                     Source::kOutside);
    }
  }
}

// Copies the input that a tile reads, four channels of kAtOnce pixels at a time. Loads of what does
// not exist go to something that does and are masked, which costs less than predicates.
template <class T, class Bits>
__device__ __forceinline__ void load_tile(const Params& p, uint32_t* tile, const int* lines,
                                          int sample) {
  constexpr int kPerWord = 4 / sizeof(T), kAtOnce = 5;
  const Bits* image = static_cast<const Bits*>(p.source.data) + sample * p.source.sample_stride;
#pragma unroll 1
  for (int channel = 0; channel < p.channels; channel += 4, tile += 4 / kPerWord * p.plane_words) {
    const Bits* planes[4];
#pragma unroll
    for (int c = 0; c < 4; ++c)
      planes[c] =
          opaque_address(image + min(channel + c, p.channels - 1) * p.source.channel_stride);
#pragma unroll 1
    for (int first = threadIdx.x; first < p.plane_words; first += kAtOnce * kThreads) {
      int offsets[kAtOnce];
      uint32_t bits[kAtOnce][4];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        int row = min(first + i * kThreads, p.plane_words - 1);
        const int column = p.tile_width.peel(row);
        offsets[i] = lines[column] + lines[p.tile_width.value() + row];
#pragma unroll
        for (int c = 0; c < 4; ++c) bits[i][c] = planes[c][unsigned(max(offsets[i], 0))];
      }
#pragma unroll
      for (int c = 0; c < 4; c += kPerWord) {
        const uint32_t mask = channel + c + kPerWord <= p.channels ? ~0u : 0xffff;
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const uint32_t low = bits[i][c], high = bits[i][c + kPerWord - 1];
          const uint32_t word = sizeof(Bits) == 2
                                    ? __byte_perm(low, high, 0x5410)
                                    : make_word<T>(__uint_as_float(low), __uint_as_float(high));
          if (channel + c < p.channels && first + i * kThreads < p.plane_words)
            tile[c / kPerWord * p.plane_words + first + i * kThreads] =
                word & mask & ~(offsets[i] >> 31);
        }
      }
    }
  }
}

template <class T, int kTilesM, int kColumns, class Products, int kBlocks>
__global__ __launch_bounds__(kThreads, kBlocks) void conv(const __grid_constant__ Params p) {
  if constexpr (!kMultiplies<T>) return absent();
  extern __shared__ __align__(1024) char memory[];
  int* const offsets = reinterpret_cast<int*>(memory + p.products * kColumns * 32);
  int* const lines = offsets + p.products * 8;
  uint32_t* const tile = reinterpret_cast<uint32_t*>(lines + p.lines);
  release_next_kernel();
  if (!p.constant_weights) wait_for_inputs();
  arrange_weights<T, kColumns>(p, memory, offsets);
  Products::publish_weights();
  wait_for_inputs();

  // Calls visit(i, y, x) for each of this thread's rows. Working these out again saves registers.
  const auto each_row = [&](auto visit) {
    const int first = opaque(threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4);
#pragma unroll
    for (int i = 0; i < 2 * kTilesM; ++i) {
      const int row = first + i / 2 * 64 + i % 2 * 8;
      visit(i, row >> p.width_shift, row & ((1 << p.width_shift) - 1));
    }
  };
  const Products products(memory);
  using Sums = Accumulator<T, kTilesM, kColumns>;
  std::conditional_t<sizeof(T) == 2, RunningMoments<T, Sums>, std::nullptr_t> moments;
#pragma unroll 1
  for (int index = blockIdx.x; index < p.tiles; index += gridDim.x) {
    int sample = blockIdx.z * p.tiles + index;
    const int left = p.tiles_x.peel(sample) << p.width_shift;
    const int top = p.tiles_y.peel(sample) * (kTilesM * 64 >> p.width_shift);
    const int slice = sample, z = p.out.extents[0].peel(sample);
    const Source& in = p.source;
    find_lines(p, lines,
               {z * in.stride[0] - in.pad[0], top * in.stride[1] - in.pad[1],
                left * in.stride[2] - in.pad[2]});
    __syncthreads();
    if (sizeof(T) == 4 || in.is_float)
      load_tile<T, uint32_t>(p, tile, lines, sample);
    else if constexpr (sizeof(T) == 2)
      load_tile<T, uint16_t>(p, tile, lines, sample);

    Sums accumulator;
    accumulator.start(blockIdx.y * kColumns, p.out.filters, p.out.bias);
    int corners[2 * kTilesM];  // in bytes
    each_row([&](int i, int y, int x) {
      corners[i] = opaque(4 * (y * in.stride[1] * p.tile_width.value() + x * in.stride[2]));
    });
    __syncthreads();

    Products::pin(accumulator.sums);
#pragma unroll 1
    for (int product = 0; product < p.products; ++product) {
      const int2 pair = reinterpret_cast<const int2*>(offsets)[product * 4 + threadIdx.x % 4];
      // Masks, since a condition would become a branch around each load.
      const int masks[] = {opaque(~pair.x >> 31), opaque(~pair.y >> 31)};
      uint32_t a[kTilesM][4];
#pragma unroll
      for (int i = 0; i < 4 * kTilesM; ++i) {
        const int offset = i % 4 < 2 ? pair.x : pair.y;
        const char* word = reinterpret_cast<const char*>(tile) + max(offset, 0);
        a[i / 4][i % 4] = *reinterpret_cast<const uint32_t*>(word + corners[i / 4 * 2 + i % 2]) &
                          masks[i % 4 / 2];
      }
      products.add(accumulator.sums, a, product);
    }
    Products::pin(accumulator.sums);

    const int width = p.out.extents[2].value(), height = p.out.extents[1].value();
    each_row([&](int i, int y, int x) {
      y += top, x += left;
      accumulator.pixels[i] = x < width && y < height ? (slice * height + y) * width + x : -1;
    });
    const auto general = [&] { accumulator.template store<16>(p.out); };
    if constexpr (sizeof(T) == 4) {
      general();
    } else {
      const auto common = [&] {
        typename Sums::Words words;
        accumulator.finish_common(p.out, nullptr, words);
        accumulator.store_words(p.out, words);
        if (!p.partials) return;
        moments.add(accumulator, words);
        const int parts = gridDim.x * kThreads / 32;
        if (index + gridDim.x >= p.tiles)
          moments.flush(accumulator,
                        p.partials + int64_t{blockIdx.z} * p.out.filters * parts +
                            (blockIdx.x * kThreads + threadIdx.x) / 32,
                        parts);
      };
      choose_epilogue(p.out, common, general);
    }
  }
}

template <class T, int kTilesM, int kColumns, class Products, int kBlocks = 4>
void add_kernel(KernelTable& table) {
  add_variant(table, {Products::kFamily, kDataTypeOf<T>, 64 * kTilesM, kColumns, kBlocks,
                      conv<T, kTilesM, kColumns, Products, kBlocks>});
}

}  // namespace onnxfuse::stem
