// One warp's part of a banded depthwise filter, from inputs in shared memory to results there.
#pragma once

#include "kernels/depthwise/band.hpp"
#include "kernels/device/mma.cuh"
#include "kernels/device/swizzle.hpp"
#include "kernels/epilogue/general.cuh"

namespace onnxfuse::band {

// Lane 4g + q holds what takes input q of each span to output g / 2, in channel g % 2 of each pair.
template <int kHeight, int kSpans>
__device__ __forceinline__ void load_bands(const void* weights, int filter_width, int first_channel,
                                           uint32_t (&to)[4][kHeight][kSpans]) {
  const int lane = threadIdx.x % 32, odd = lane / 4 % 2, first_tap = lane % 4 - lane / 8;
  const auto* from = static_cast<const uint16_t*>(weights) +
                     (first_channel + odd) * kHeight * filter_width + first_tap;
#pragma unroll
  for (int i = 0; i < 4 * kHeight * kSpans; ++i) {
    const int pair = i / kSpans / kHeight, row = i / kSpans % kHeight, span = i % kSpans;
    const uint16_t* line = from + (2 * pair * kHeight + row) * filter_width;
    to[pair][row][span] =
        unsigned(first_tap + 4 * span) < filter_width ? uint32_t(line[4 * span]) << 16 * odd : 0;
  }
}

// Writes the first sums of each of the warp's four pairs.
__device__ __forceinline__ void load_bias(const Strips& p, int first_channel, float4* bias) {
  const int lane = threadIdx.x % 32;
  if (lane < 16)
    reinterpret_cast<float*>(bias)[lane] =
        p.bias ? p.bias[first_channel + lane / 4 * 2 + lane % 2] : 0;
  __syncwarp();
}

// Adds one input row. `sums[r]` has then had the filter's rows up to r, so the last is complete.
// Sum 4 * pair + 2 * output + e is for channel e of that pair.
template <class T, int kHeight, int kSpans>
__device__ __forceinline__ void add_row(const Vector<T, 8> (&inputs)[kSpans + 2],
                                        const uint32_t (&bands)[4][kHeight][kSpans],
                                        const float4* bias, uint32_t zero,
                                        float (&sums)[kHeight][16]) {
#pragma unroll
  for (int i = 0; i < 4 * ceil_div(kSpans, 2); ++i) {
    const int pair = i % 4, span = i / 4 * 2;
    // A product needs its inputs in neighbouring registers. Given plain copies, ptxas gathers them
    // again for every product; the results of an instruction it keeps.
    const auto input = [&](int next) {
      const uint32_t word = inputs[span + next].words[pair];
      return kHeight == 1 ? word : span % 4 ? word ^ zero : word | zero;
    };
#pragma unroll
    for (int r = kHeight - 1; r >= 0; --r) {
      float* const to = sums[r] + 4 * pair;
      if (span == 0) {
        const float* from = sums[max(r - 1, 0)] + 4 * pair;
        const float4 start = r == 0 ? bias[pair] : float4{from[0], from[1], from[2], from[3]};
        to[0] = start.x, to[1] = start.y, to[2] = start.z, to[3] = start.w;
      }
      const uint32_t* band = bands[pair][r] + span;
      if (span + 1 < kSpans)
        mma<T>(to, {input(0), input(2), input(1), input(3)}, band[0], band[1]);
      else
        mma<T>(to, {input(0), input(2)}, band[0]);
    }
  }
}

// A team's way through its steps. Each part of a strip starts with kLead steps that finish no row.
template <int kHeight> struct Cursor {
  static constexpr int kLead = (kHeight - 1) / kStepRows;
  int step, lead = kLead;

  __device__ __forceinline__ void advance(const Strips& p) {
    if (lead > 0) {
      --lead;
    } else if (int strip = ++step; p.strip_steps.peel(strip) == 0) {
      lead = kLead;
    }
  }

  // The first output column, row and sample. Rows that share no inputs are better walked across.
  __device__ __forceinline__ int3 origin(const Strips& p) const {
    int rest = step, across = kHeight == 1 ? p.strips_across.peel(rest) : 0;
    const int down = p.strip_steps.peel(rest) - lead;
    if (kHeight > 1) across = p.strips_across.peel(rest);
    return {across * (kColumns >> p.sample_shift), down * kStepRows, rest << p.sample_shift};
  }
};

// The first of a lane's two outputs; the second is eight columns on. Eight neighbouring lanes take
// eight neighbouring pixels, which the swizzle puts in different banks.
struct Place {
  int sample, column;

  __device__ __forceinline__ Place(const Strips& p, int lane) {
    const int across = lane / 8 * 16 + lane % 8;
    sample = (across << p.sample_shift) / kColumns;
    column = across & ((kColumns >> p.sample_shift) - 1);
  }

  // Of this warp's channels, `shift` columns on. The swizzle repeats every eight pixels.
  __device__ __forceinline__ int offset(int width, int row, int shift) const {
    const int pixel = (sample * kStepRows + row) * width + column + shift;
    return swizzled(pixel * kRowBytes + threadIdx.x / 32 % 4 * 16, kRowBytes);
  }
};

// The zeros of the band would spread an infinity or a NaN to outputs that do not read it. A thread
// that sees such a sum computes its row's results again, from global memory.
template <class T, int kHeight>
__device__ __forceinline__ void repair(const Strips& p, int3 origin, int row, int first_channel,
                                       char* staging) {
  const Place place(p, opaque(threadIdx.x) % 32);
  const int sample = origin.z + place.sample, taps = kHeight * p.filter_width;
  if (sample >= p.batch) return;
#pragma unroll 1
  for (int i = 0; i < 8; ++i) {
    const int channel = opaque(first_channel) + i % 4 * 2, shift = i / 4 * 8;
    float sums[2] = {p.bias ? p.bias[channel] : 0, p.bias ? p.bias[channel + 1] : 0};
#pragma unroll 1
    for (int tap = 0; tap < taps; ++tap) {
      const int r = tap % kHeight, s = tap / kHeight;
      const unsigned y = origin.y + row - p.pad_top + r;
      const unsigned x = origin.x + place.column + shift - p.pad_left + s;
      if (y >= p.height || x >= p.width) continue;
      const int64_t pixel = (sample * p.height + y) * p.width + x;
      const T* inputs = static_cast<const T*>(p.input) + pixel * p.input_pitch + channel;
      const T* weights = static_cast<const T*>(p.weights) + channel * taps + r * p.filter_width + s;
      sums[0] += float(inputs[0]) * float(weights[0]);
      sums[1] += float(inputs[1]) * float(weights[taps]);
    }
    uint32_t word[1];
    common::finish<T>(p.epilogue, sums, word);
    const int offset = place.offset(kColumns >> p.sample_shift, row, shift);
    reinterpret_cast<uint32_t*>(staging + offset)[i % 4] = word[0];
  }
}

// Finishes one row's sums into `to`, and returns false if one may not have been finite.
template <class T>
__device__ __forceinline__ bool stage_row(const Strips& p, float (&sums)[16], char* to) {
  float probe = 0;  // An input that is not finite reaches both channels of its pair.
#pragma unroll
  for (int i = 0; i < 4; ++i) probe = fmaf(sums[4 * i], sums[4 * i + 2], probe);
  uint32_t words[8];
  common::finish<T>(p.epilogue, sums, words);
#pragma unroll
  for (int i = 0; i < 2; ++i)
    *reinterpret_cast<uint4*>(to + i * 8 * kRowBytes) = {words[i], words[2 + i], words[4 + i],
                                                         words[6 + i]};
  return isfinite(probe);
}

// Adds the input rows in `stage`, and puts the rows that they complete in `staging`.
template <class T, int kHeight, int kSpans>
__device__ __forceinline__ void add_step(const Strips& p, const Cursor<kHeight>& now,
                                         const Place& place, const char* stage,
                                         const uint32_t (&bands)[4][kHeight][kSpans],
                                         const float4* bias, int first_channel,
                                         float (&sums)[kHeight][16], char* staging) {
#pragma unroll 1
  for (int row = 0; row < kStepRows; ++row) {
    Vector<T, 8> inputs[kSpans + 2];
#pragma unroll
    for (int i = 0; i < kSpans + 2; ++i) {
      const int offset = place.offset(p.box_width, row, i % 2 * 4) + i / 2 * 8 * kRowBytes;
      inputs[i] = Vector<T, 8>::load(reinterpret_cast<const T*>(stage + offset));
    }
    add_row<T>(inputs, bands, bias, p.zero, sums);
    if (now.lead > 0) continue;
    char* const to = staging + place.offset(kColumns >> p.sample_shift, row, 0);
    if (!stage_row<T>(p, sums[kHeight - 1], to)) [[unlikely]]
      repair<T, kHeight>(p, now.origin(p), row, first_channel, staging);
    __syncwarp();
  }
}

// Calls `add.operator()<T, kHeight, kSpans>()` for each kernel that a family compiles.
template <class Add> void each_shape(Add add) {
  const auto of_type = [&]<class T>(T) {
    add.template operator()<T, 1, 5>(), add.template operator()<T, 1, 9>();
    add.template operator()<T, 5, 2>(), add.template operator()<T, 7, 3>();
  };
  of_type(__half{}), of_type(__nv_bfloat16{});
}

}  // namespace onnxfuse::band
