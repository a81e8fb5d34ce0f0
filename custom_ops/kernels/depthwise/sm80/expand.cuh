// A 1x1 convolution and the depthwise one that it feeds, with the wide tensor kept on the chip.
//
// A block copies a tile of the narrow input, which all its teams read. Each expands it to
// 32 channels, margin included, as one plane of 16-byte pixels for each of its warps. The results
// take the planes' place. With one stage, the next tile arrives while the warps filter their
// planes.
#pragma once

#include "kernels/depthwise/sm80/copies.cuh"
#include "kernels/device/launch.cuh"

namespace onnxfuse::sm80_depthwise {

// A team's filters are reordered, so that lane 4g + q gets the sums of all of plane q.
__device__ __forceinline__ void fetch_expansion(const Params& p, char* memory, int slab_channel) {
  const Expand& e = p.expand;
  const int channels = blockDim.x / 4;
  copy_each<4>(threadIdx.x, channels * p.source.chunks.value(), blockDim.x, [&](int row) {
    const int chunk = p.source.chunks.peel(row);
    const int filter = slab_channel + (row & ~30) + (row & 6) * 4 + (row & 24) / 4;
    return Copy{memory + e.weights_offset + row * e.pitch + chunk * 16,
                static_cast<const uint16_t*>(e.weights) + filter * p.source.channels + chunk * 8,
                filter < p.out.filters && chunk * 8 < p.source.channels};
  });
  if (const int first = threadIdx.x * 4; first < channels) {
    float* const to = reinterpret_cast<float*>(memory + e.bias_offset) + first;
    if (e.bias)
      copy_or_clear(to, e.bias + slab_channel + first, slab_channel + first < p.out.filters);
    else
      *reinterpret_cast<float4*>(to) = {};
  }
}

// One warp's part of kCount passes, from pass `first` on: 16 pixels of each, in 32 channels.
// `weights`, `bias` and `to` are this lane's own.
template <class T, int kCount, int kPixels>
__device__ __forceinline__ void expand_passes(const Expand& e, const char* input, int first,
                                              const char* weights, const float* bias, char* to) {
  const auto biases = Vector<float, 8>::load(bias);
  float sums[kCount][16];
  const char* rows[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int pixel = (first + i) * kPassPixels + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 16;
    rows[i] = input + min(pixel, kPixels - 1) * e.pitch + (threadIdx.x & 16);
#pragma unroll
    for (int j = 0; j < 16; ++j) sums[i][j] = biases[j / 4 * 2 + j % 2];
  }
  const auto add_product = [&](int offset) {
    uint32_t filters[2][4], pixels[kCount][4];
    load_matrices(weights + offset, filters[0]);
    load_matrices(weights + 16 * e.pitch + offset, filters[1]);
#pragma unroll
    for (int i = 0; i < kCount; ++i) load_matrices(rows[i] + offset, pixels[i]);
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) {
      const uint32_t* pair = filters[i % 4 / 2] + i % 2 * 2;
      mma<T>(sums[i / 4] + i % 4 * 4, pixels[i / 4], pair[0], pair[1]);
    }
  };
  add_product(0);  // apart from the loop, it reads the biases without a copy of them
#pragma unroll 1
  for (int product = 1; product < e.products; ++product) add_product(product * 32);
  common::with_activation<T>(e.epilogue, [&](auto activate) {
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const float* from = sums[i / 2] + i % 2 * 2;
      const auto word = [&](int j) { return activate(from[4 * j], from[4 * j + 1]); };
      reinterpret_cast<uint4*>(to)[(first + i / 2) * kPassPixels + i % 2 * 8] = {word(0), word(1),
                                                                                 word(2), word(3)};
    }
  });
}

template <class T, int kSize, int kStride, int kRows, bool kStacked>
__global__ __launch_bounds__(kMostTeams* kTeamThreads,
                             1) void expand_conv(const __grid_constant__ Params p) {
  if constexpr (!kMultiplies<T>) return absent();
  constexpr int kWidth = reach(kStacked ? 8 : 16, kSize, kStride);
  constexpr int kHeight = reach(kRows, kSize, kStride), kPixels = (kWidth * kHeight) << kStacked;
  constexpr int kPasses = ceil_div(kPixels, kPassPixels), kPlaneBytes = plane_bytes(kPixels);
  constexpr int kAtOnce = ceil_div(kPasses, ceil_div(kPasses, kSize == 3 ? 3 : 2));
  constexpr int kResultLine = 16 * 16;
  constexpr bool kSplit = kStride == 2;
  extern __shared__ __align__(128) char memory[];
  const Expand& e = p.expand;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, team = warp / 4;
  int first_tile = blockIdx.x;
  const int slab_channel = p.slabs.peel(first_tile) * (blockDim.x / 4);
  const int team_channel = slab_channel + team * kTeamChannels;
  const int first_channel = slab_channel + warp * 8, filter = first_channel + lane % 4 * 2;
  char* const plane = memory + e.planes_offset + warp * kPlaneBytes;
  char* const lane_plane = memory + e.planes_offset + (team * 4 + lane % 4) * kPlaneBytes;
  const auto fetch = [&](int tile, int stage_offset) {
    const auto top_of = [&](bool second, int x, int chunk) {
      const int pixel = second * kWidth * kHeight + place_of<kWidth, kSplit>(x);
      return memory + stage_offset + pixel * e.pitch + chunk * 16;
    };
    fetch_tile<kHeight>(p, tile_columns<kStride>(p, Origin(p, tile, kRows), 1, 0, p.source.channels,
                                                 kWidth * e.pitch, top_of));
  };

  release_next_kernel();
  wait_for_inputs();
  fetch(first_tile, 0);
  fetch_expansion(p, memory, slab_channel);
  const Filter<T, Form::kExpanded, kSize, kStride, kRows> weights(p, first_channel);

  const char* const filters = memory + e.weights_offset + (lane & 8) * 2 +
                              (team * kTeamChannels + lane / 16 * 8 + lane % 8) * e.pitch;
  const float* const biases =
      reinterpret_cast<float*>(memory + e.bias_offset) + team * kTeamChannels + lane % 4 * 8;
  char* const expanded = lane_plane + (warp % 4 * 16 + lane / 4) * 16;
  const char* const corner =
      plane +
      (corner_of(lane % 16, 1, kStacked, kPixels) + place_of<kWidth, kSplit>(lane / 16)) * 16;
  const int other_stage = (p.stages - 1) * p.stage_bytes;
  int stage_offset = 0;
#pragma unroll 1
  for (int tile = first_tile; tile < p.tiles; tile += p.tile_step) {
    // Past this barrier the last tile's results have left the planes.
    finish_copies();
    const int next = tile + p.tile_step;
    if (p.stages > 1 && next < p.tiles) fetch(next, other_stage - stage_offset);
    const char* const input = memory + stage_offset;
    stage_offset = other_stage - stage_offset;
    if (team_channel < p.out.filters) {
#pragma unroll 1
      for (int pass = 0; pass + kAtOnce <= kPasses; pass += kAtOnce)
        expand_passes<T, kAtOnce, kPixels>(e, input, pass, filters, biases, expanded);
      if constexpr (constexpr int kRest = kPasses % kAtOnce; kRest > 0)
        expand_passes<T, kRest, kPixels>(e, input, kPasses - kRest, filters, biases, expanded);
    }
    __syncthreads();
    if (p.stages == 1 && next < p.tiles) fetch(next, 0);

    const Origin origin(p, tile, kRows);
    if (first_channel < p.out.filters) {
      clear_padding<kWidth, kHeight, 1 + kStacked, kSplit>(
          p.borders, plane, origin.x * kStride - p.pad_left, origin.y * kStride - p.pad_top);
      const auto input_at = [&](int y, int x) { return corner + (y * kWidth + x / kStride) * 16; };
      const auto pixel_at = [&](int pixel) {
        return plane + (pixel / kWidth * kWidth + place_of<kWidth, kSplit>(pixel % kWidth)) * 16;
      };
      float sums[4 * kRows];
      weights.apply(p, input_at, pixel_at, sums);
      uint32_t words[2 * kRows];
      const float total = finish_common<T, kRows>(p, origin, sums, words);
      stage_results<kRows>({plane + lane * 4, plane + 8 * 16 + lane * 4}, kResultLine, words);
      if (p.sums) write_total(p, origin, filter, total);
    }
    __syncthreads();
    const int place = threadIdx.x % kTeamThreads / 4;
    store_column<T, kRows>(p, origin, 1, place, team_channel + lane % 4 * 8,
                           lane_plane + place % 16 * 16, kResultLine);
  }
}

template <class T, int kSize, int kStride, bool kStacked, int... kRows>
void add_expansion(KernelTable& table) {
  (add_variants(table, {{kDataTypeOf<T>, Form::kExpanded, kSize, kStride, kRows, kStacked},
                        expand_conv<T, kSize, kStride, kRows, kStacked>}),
   ...);
}

template <class T> void add_expansions(KernelTable& table) {
  add_expansion<T, 3, 1, false, 7>(table);
  add_expansion<T, 3, 2, true, 4>(table);
  add_expansion<T, 5, 1, false, 7>(table);
  add_expansion<T, 5, 2, false, 2>(table);
  if constexpr (std::is_same_v<T, __half>) {
    add_expansion<T, 3, 1, true, 7>(table);
    add_expansion<T, 3, 1, false, 2>(table);
    add_expansion<T, 3, 2, false, 2>(table);
    add_expansion<T, 5, 1, false, 2>(table);
  }
}

}  // namespace onnxfuse::sm80_depthwise
