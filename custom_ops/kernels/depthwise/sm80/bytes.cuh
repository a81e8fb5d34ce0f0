// One warp's part of an 8-bit depthwise tile: 16 channels, as two products of eight filters each.
#pragma once

#include "kernels/depthwise/sm80/params.hpp"
#include "kernels/depthwise/tile.cuh"
#include "kernels/epilogue/quantized.cuh"

namespace onnxfuse::sm80_depthwise {

template <int kSize, int kStride, int kRows> class ByteFilter {
  static constexpr int kTaps = kSize * kSize;
  // Its row 2y + s is output row y of strip s, and a lane has four neighbouring filters.
  using Sums = Accumulator<int8_t, kRows, 16>;

 public:
  __device__ __forceinline__ ByteFilter(const Params& p, int first_channel)
      : first_filter_(first_channel + threadIdx.x % 4 * 4) {
    if (first_channel >= p.out.filters) return;
    if (p.group_channels == 1)
      load_weights<uint8_t>(p, first_channel);
    else if (p.group_channels == 2)
      load_weights<uint16_t>(p, first_channel);
    else
      load_weights<uint32_t>(p, first_channel);
    factors_ = quantized::factors_at(p.bytes, first_filter_);
  }

  // `input_at` is as in multiply(). Gives four bytes for each row, or else stores halves.
  template <class InputAt>
  __device__ __forceinline__ void run(const Params& p, const Origin& origin, InputAt input_at,
                                      uint32_t (&words)[2 * kRows]) const {
    Sums tile{.first_filter = first_filter_, .end_filter = p.out.filters};
    multiply<int8_t, kSize, kStride, kRows>(input_at, weights_,
                                            reinterpret_cast<uint32_t (&)[8 * kRows]>(tile.sums));
    const int step = kStride == 1 ? p.dilation.value() : 1;
    const auto y_of = [&](int row) { return origin.y + row / 2 * step; };
    const auto x_of = [&](int row) {
      return origin.x + int(threadIdx.x % 32 / 4 + (p.stacked ? 0 : row % 2 * 8)) * step;
    };
    const int width = p.out.extents[2].value(), height = p.out.extents[1].value();
    if (p.bytes.border_bias)
      quantized::add_borders(tile, p.bytes, p.out.filters, [&](int row) {
        constexpr int kCounts = kSize / 2 + 1;
        return quantized::border_index(p.bytes.borders[1], min(y_of(row), height - 1)) * kCounts *
                   kCounts +
               quantized::border_index(p.bytes.borders[2], min(x_of(row), width - 1));
      });
    const auto find_pixels = [&] {
#pragma unroll
      for (int row = 0; row < 2 * kRows; ++row) {
        const int sample = origin.sample + row % 2 * p.stacked, x = x_of(row), y = y_of(row);
        tile.pixels[row] =
            sample < p.batch && y < height && x < width ? (sample * height + y) * width + x : -1;
      }
    };
    quantized::Results<Sums> results(tile, p.bytes, 0, [&](int, int) { return factors_; });
    results.finish(p.out, nullptr, find_pixels);
    if (results.has(ByteStage::kHalves)) find_pixels(), results.store_halves(p.out);
#pragma unroll
    for (int row = 0; row < 2 * kRows; ++row) words[row] = results.bytes_of(row).words[0];
  }

 private:
  // Lane 4g + q has, of each tap's matrix, the channels 4q to 4q + 3 for the column g.
  template <class Word>
  __device__ __forceinline__ void load_weights(const Params& p, int first_channel) {
    const int channel = threadIdx.x % 4 * 4, group = p.group_channels;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int filter = Sums::filter_in(8 * half + threadIdx.x % 32 / 4);
      const bool used = (filter ^ channel) < max(group, 4);
      const char* const from = static_cast<const char*>(p.weights) +
                               (first_channel + filter) * kTaps * group + (channel & (group - 1));
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap)
        weights_[half * kTaps + tap] =
            used ? uint32_t(*reinterpret_cast<const Word*>(from + tap * group))
                       << (filter & 4 - sizeof(Word)) * 8
                 : 0;
    }
  }

  int first_filter_;
  uint32_t weights_[2 * kTaps];
  quantized::Factors factors_;
};

}  // namespace onnxfuse::sm80_depthwise
