// One warp's sixteen channels of a whole map, through the expansion and the filter.
//
// The expansion has the channels as its rows, so a warp makes its own two planes, and waits for no
// other warp. The planes have no padding, and the filter's results replace its inputs.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "kernels/depthwise/tile.cuh"
#include "kernels/device/sm90/wgmma.cuh"
#include "kernels/sample/sm90/share.cuh"

#include <cute/arch/mma_sm90_gmma_ext.hpp>

namespace onnxfuse {
ONNXFUSE_WGMMA_PAIR_ATOMS(112)
}

namespace onnxfuse::sm90_sample {

// Activates and rounds. Each kind is a copy of the code, so these are only the mobile networks'.
template <class T, int N>
__device__ __forceinline__ void finish(const CommonEpilogue& e, float (&values)[2 * N],
                                       uint32_t (&words)[N]) {
  if (e.kind == ActivationKind::kSilu)
    detail::map(values, [](float x) { return common::silu<T>(x); });
  else if (e.kind == ActivationKind::kHardSwish)
    detail::map(values, [](float x) { return detail::hard_swish(x); });
#pragma unroll
  for (int i = 0; i < N; ++i) words[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
  if (e.kind != ActivationKind::kIdentity) return;
#pragma unroll
  for (uint32_t& word : words) word = clamp_pair<T>(e.last, word);
}

template <class T, int kSize, int kStride, int kRows> class Planes {
  static constexpr int kPixels = pixels_at_once(kStride, kRows);

 public:
  __device__ __forceinline__ Planes(const Params& p, const Share& share)
      : p_(p), share_(share), first_plane_(p.planes_offset + share.warp * 2 * p.plane_bytes) {
    const int first = share.first_channel();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first + half * 8 + share.lane / 4,
                pair = first + half * 8 + share.lane % 4 * 2;
      expand_biases_[half] = p.expand_bias && row < p.filter.out.filters ? p.expand_bias[row] : 0;
      filter_biases_[half] = {bias_of(p.filter.out, pair), bias_of(p.filter.out, pair + 1)};
    }
  }

  __device__ __forceinline__ void expand() const {
    barrier_at(share_.header().weights_full[share_.group]).wait(0);
    barrier_at(share_.header().input_full).wait(0);
#pragma unroll 1
    for (int first = 0; first < p_.area; first += kPixels) expand_from(first);
    __syncwarp();
  }

  // With a gate, it also leaves the means in the block's vector.
  __device__ __forceinline__ void filter() const {
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const int plane = first_plane_ + half * p_.plane_bytes;
      float2 total{};
      if (share_.first_channel() + half * 8 < p_.filter.out.filters) {
        total = filter_plane(half, plane);
      } else {  // its zero weights would not hide what an infinity made of it
#pragma unroll 1
        for (int i = share_.lane; i < p_.output_area; i += 32) share_.at<uint4>(plane)[i] = {};
      }
      if (!p_.gate.hidden) continue;
#pragma unroll
      for (int bit = 4; bit < 32; bit *= 2)
        total.x += __shfl_xor_sync(~0u, total.x, bit),
            total.y += __shfl_xor_sync(~0u, total.y, bit);
      if (share_.lane < 4)
        share_.at<uint32_t>(p_.vector_offset)[share_.warp * 8 + half * 4 + share_.lane] =
            pack_pair<T>(total.x * p_.gate.inverse_area, total.y * p_.gate.inverse_area);
    }
  }

 private:
  __device__ __forceinline__ void expand_from(int first) const {
    constexpr int kChunkBytes = kGroup * kRowBytes;
    float sums[1][kPixels / 2];
#pragma unroll
    for (int i = 0; i < kPixels / 2; ++i) sums[0][i] = expand_biases_[i / 2 % 2];
    const uint32_t start = shared_address(share_.memory);
    uint32_t weights = (start + p_.weights_offset + share_.group * p_.chunks * kChunkBytes) / 16;
    uint32_t pixels = (start + p_.input_offset + first * kRowBytes) / 16;
    pin_registers(sums);
#pragma unroll 1
    for (int left = p_.products; left > 0; left -= 4) {
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        if (k >= left) break;
        cute::warpgroup_arrive();
        Wgmma<T, kPixels>::from_shared(sums[0], tile_descriptor(kRowBytes) | (weights + 2 * k),
                                       tile_descriptor(kRowBytes) | (pixels + 2 * k));
        cute::warpgroup_commit_batch();
      }
      weights += kChunkBytes / 16, pixels += p_.input_chunk_bytes >> 4;
    }
    cute::warpgroup_wait<0>();
    pin_registers(sums);
    uint32_t words[kPixels / 4];
    finish<T>(p_.expand, sums[0], words);
    const int lane = share_.lane, pixel = first + lane / 16 * 8 + lane % 8;
    auto* const plane = share_.at<cute::uint128_t>(first_plane_ + lane / 8 % 2 * p_.plane_bytes);
#pragma unroll
    for (int i = 0; i < kPixels / 4; i += 4)
      cute::SM90_U16x8_STSM_T::copy(words[i], words[i + 1], words[i + 2], words[i + 3],
                                    plane[min(pixel + 4 * i, p_.area)]);
  }

  // The tile of depthwise/tile.cuh, whose stacked strips are here one below the other. Returns the
  // sums of the lane's results.
  __device__ __forceinline__ float2 filter_plane(int half, int plane) const {
    const depthwise::Tiling& f = p_.filter;
    const int first = share_.first_channel() + half * 8, lane = share_.lane;
    const int height = f.out.extents[1].value(), width = f.out.extents[2].value();
    __builtin_assume(f.group_channels == 1);
    uint32_t weights[kSize * kSize];
    depthwise::load_weights(
        f, first,
        share_.at<uint16_t>(p_.taps_offset) + (share_.warp * 2 + half) * 8 * kSize * kSize,
        weights);
    const float2 bias = half ? filter_biases_[1] : filter_biases_[0];
    const int step = kRows << f.stacked;
    // The results of a tile wait until the next one has read their rows.
    uint32_t words[2 * kRows];
    int rows[2] = {};  // that the lane has in each strip
    float2 total{};
#pragma unroll 1
    for (int top = 0;; top += step) {
      float sums[4 * kRows];
      if (top < height) {
#pragma unroll
        for (int i = 0; i < 4 * kRows; ++i) sums[i] = i % 2 ? bias.y : bias.x;
        multiply(plane, top, weights, first + lane % 4 * 2, sums);
      }
#pragma unroll
      for (int strip = 0; strip < 2; ++strip) {
        const int x = lane / 4 + (f.stacked ? 0 : strip * 8), y = top + f.stacked * strip * kRows;
        const int to = plane + ((y - step) * width + x) * 16 + lane % 4 * 4;
#pragma unroll
        for (int row = 0; row < kRows; ++row)
          if (row < rows[strip])
            *share_.at<uint32_t>(to + row * width * 16) = words[2 * row + strip];
        rows[strip] = x < width ? height - y : 0;
      }
      if (top >= height) return total;
      finish<T>(f.out.common, sums, words);
      if (p_.gate.hidden) {
#pragma unroll
        for (int i = 0; i < 2 * kRows; ++i)
          if (const float2 pair = unpack_pair<T>(words[i]); i / 2 < rows[i % 2])
            total.x += pair.x, total.y += pair.y;
      }
    }
  }

  // An address outside the map becomes that of the zeros in the same banks.
  __device__ __forceinline__ void multiply(int plane, int first_row,
                                           const uint32_t (&weights)[kSize * kSize], int filter,
                                           float (&sums)[4 * kRows]) const {
    const depthwise::Tiling& f = p_.filter;
    const auto mask = [](int at, int size) { return unsigned(at) < size ? ~0 : 0x70; };
    const int lane = share_.lane, top = first_row * kStride - f.pad_top;
    const int corner_y = top + f.stacked * (lane / 8 % 2) * kRows * kStride;
    const int corner_x = (lane & 15 >> f.stacked) * kStride - f.pad_left + lane / 16;
    const int corner = plane + (corner_y * p_.width + corner_x) * 16;
    const auto input_at = [&](int y, int x) {
      return share_.memory + (corner + (y * p_.width + x) * 16 & mask(corner_y + y, p_.height) &
                              mask(corner_x + x, p_.width));
    };
    const auto pixel_at = [&](int pixel) {
      const int y = top + pixel / kRowPitch, x = pixel % kRowPitch - f.pad_left;
      return share_.memory +
             (plane + (y * p_.width + x) * 16 & mask(y, p_.height) & mask(x, p_.width));
    };
    depthwise::multiply<T, kSize, kStride, kRows>(input_at, weights, sums);
    depthwise::repair<T, kSize, kStride>(f, pixel_at, filter, sums);
    __syncwarp();
  }

  const Params& p_;
  const Share& share_;
  const int first_plane_;
  float expand_biases_[2];
  float2 filter_biases_[2];
};

}  // namespace onnxfuse::sm90_sample
