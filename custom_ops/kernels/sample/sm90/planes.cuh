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

template <class T, int kSize, int kStride, int kRows, Repertoire kKnows> class Planes {
  static constexpr Repertoire kCurves = kKnows & kWideCurves;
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
      if (!has_gate<kKnows>(p_)) continue;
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
    common::finish<T, kCurves>(p_.expand, sums[0], words);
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
    float2 total{};
#pragma unroll 1
    for (int top = 0;; top += step) {
      float sums[4 * kRows];
      if (top < height) {
#pragma unroll
        for (int i = 0; i < 4 * kRows; ++i) sums[i] = i % 2 ? bias.y : bias.x;
        multiply(plane, top, weights, first + lane % 4 * 2, sums);
      }
      if (top > 0) store(plane, top - step, words);
      if (top >= height) return total;
      common::activate<T, kCurves>(f.out.common, sums);
      if (has_gate<kKnows>(p_)) {
        common::clamp(f.out.common, sums);
#pragma unroll
        for (int i = 0; i < 2 * kRows; ++i) {
          const int2 corner = corner_of(i % 2 * 8 + lane / 4);
          if (i / 2 < (corner.x < width ? height - top - corner.y : 0))
            total.x += sums[2 * i], total.y += sums[2 * i + 1];
        }
      }
      common::round<T>(f.out.common, sums, words);
    }
  }

  // Of one of a tile's sixteen columns.
  __device__ __forceinline__ int2 corner_of(int column) const {
    const int stacked = p_.filter.stacked;
    return {column & 15 >> stacked, column / 8 * stacked * kRows};
  }

  // Only the last tile has rows past the map, which then land on inputs that are no longer needed.
  __device__ __forceinline__ void store(int plane, int top,
                                        const uint32_t (&words)[2 * kRows]) const {
    const int width = p_.filter.out.extents[2].value(), last = plane + p_.area * 16;
    const int2 corner = corner_of(share_.lane % 16);
    const int first = corner.x < width
                          ? plane + ((top + corner.y + share_.lane / 16) * width + corner.x) * 16
                          : last;
    const auto at = [&](int y) -> auto& {
      return *share_.at<cute::uint128_t>(min(first + y * width * 16, last));
    };
#pragma unroll
    for (int y = 0; y + 1 < kRows; y += 2)
      cute::SM90_U32x4_STSM_N::copy(words[2 * y], words[2 * y + 1], words[2 * y + 2],
                                    words[2 * y + 3], at(y));
    if constexpr (kRows % 2)
      cute::SM90_U32x2_STSM_N::copy(words[2 * kRows - 2], words[2 * kRows - 1], at(kRows - 1));
  }

  // An address outside the map becomes that of the zeros in the same banks.
  __device__ __forceinline__ void multiply(int plane, int first_row,
                                           const uint32_t (&weights)[kSize * kSize], int filter,
                                           float (&sums)[4 * kRows]) const {
    const depthwise::Tiling& f = p_.filter;
    const auto mask = [](int at, int size) { return unsigned(at) < size ? ~0 : 0x70; };
    const int lane = share_.lane, top = first_row * kStride - f.pad_top;
    const int2 column = corner_of(lane % 16);
    const int corner_y = top + column.y * kStride;
    const int corner_x = column.x * kStride - f.pad_left + lane / 16;
    const int corner = opaque(plane + (corner_y * p_.width + corner_x) * 16), row = p_.width * 16;
    const auto input_at = [&](int y, int x) {
      return share_.memory + (corner + y * row + x * 16 & mask(corner_y + y, p_.height) &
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
