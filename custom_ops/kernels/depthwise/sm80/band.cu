#include "kernels/depthwise/band_tile.cuh"
#include "kernels/depthwise/sm80/band.hpp"
#include "kernels/device/launch.cuh"

namespace onnxfuse::sm80_band {
namespace {

// In both directions four threads take a column, and `channel` is the first of this one's eight.
__device__ __forceinline__ int offset_of(int sample, int row, int column, int width) {
  const int pixel = (sample * kStepRows + row) * width + column;
  return swizzled(pixel * kRowBytes + threadIdx.x % 4 * 16, kRowBytes);
}

// Starts to copy the rows that complete the outputs at `origin`.
template <int kHeight>
__device__ __forceinline__ void fetch(const Params& p, int3 origin, int channel, char* stage) {
  const int top = origin.y + kHeight - 1 - p.pad_top;
  const int columns = p.box_width << p.sample_shift;
  copy_columns<kStepRows, 3>(opaque(threadIdx.x) / 4, columns, kThreads / 4, [&](int own) {
    const int column = p.box_columns.peel(own);
    const int x = origin.x - p.pad_left + column, sample = origin.z + own;
    const bool inside = unsigned(x) < p.width && sample < p.batch && channel < p.channels;
    const int64_t pixel = (int64_t{sample} * p.height + top) * p.width + x;
    const char* from = static_cast<const char*>(p.input) + 2 * (pixel * p.input_pitch + channel);
    return [=, &p](int row) {
      return Copy{stage + offset_of(own, row, column, p.box_width), from + row * p.input_row_bytes,
                  inside && unsigned(top + row) < p.height};
    };
  });
}

__device__ __forceinline__ void store(const Params& p, int3 origin, int channel,
                                      const char* staging) {
  const int width = kColumns >> p.sample_shift;
#pragma unroll
  for (int first = 0; first < kColumns; first += kThreads / 4) {
    const int across = first + opaque(threadIdx.x) / 4;
    const int own = (across << p.sample_shift) / kColumns, column = across & (width - 1);
    const int x = origin.x + column, sample = origin.z + own;
    if (x >= p.output_width || sample >= p.batch || channel >= p.channels) continue;
    const int64_t pixel = (sample * p.output_height + origin.y) * p.output_width + x;
    char* const to = static_cast<char*>(p.output) + 2 * (pixel * p.output_pitch + channel);
#pragma unroll
    for (int row = 0; row < kStepRows; ++row)
      if (origin.y + row < p.output_height)
        *reinterpret_cast<uint4*>(to + row * p.output_row_bytes) =
            *reinterpret_cast<const uint4*>(staging + offset_of(own, row, column, width));
  }
}

template <class T, int kHeight, int kSpans>
__global__ __launch_bounds__(kThreads, teams_of(kHeight)) void depthwise_band(
    const __grid_constant__ Params p) {
  if constexpr (!kMultiplies<T>) return absent();
  extern __shared__ __align__(128) char memory[];
  int run = blockIdx.x;
  const int slab_channel = p.slabs.peel(run) * kChannels, warp = threadIdx.x / 32;
  const int first_channel = slab_channel + warp * 8, end = min((run + 1) * p.team_steps, p.steps);
  const auto moved_channel = [&] { return slab_channel + opaque(threadIdx.x) % 4 * 8; };
  Cursor<kHeight> now{run * p.team_steps};
  release_next_kernel();
  wait_for_inputs();
  fetch<kHeight>(p, now.origin(p), moved_channel(), memory + kStagesOffset);
  // A warp past the last channel works on zeros, with the last warp's weights.
  const int weights_channel = min(first_channel, p.channels - 8);
  uint32_t bands[4][kHeight][kSpans];
  load_bands(p.weights, p.filter_width, weights_channel, bands);
  float4* const bias = reinterpret_cast<float4*>(memory + kStagingBytes) + warp * 4;
  load_bias(p, weights_channel, bias);

  const Place place(p, threadIdx.x % 32);
  float sums[kHeight][16] = {};
#pragma unroll 1
  for (int stage = 0; now.step < end; stage = p.stage_bytes - stage) {
    // Past this barrier the other stage and the staging buffer are free.
    finish_copies();
    Cursor<kHeight> next = now;
    next.advance(p);
    if (next.step < end)
      fetch<kHeight>(p, next.origin(p), moved_channel(),
                     memory + kStagesOffset + p.stage_bytes - stage);
    add_step<T>(p, now, place, memory + kStagesOffset + stage, bands, bias, weights_channel, sums,
                memory);
    if (now.lead == 0) {
      __syncthreads();
      store(p, now.origin(p), moved_channel(), memory);
    }
    now = next;
  }
}

}  // namespace

void add_kernels(KernelTable& table) {
  each_shape([&]<class T, int kHeight, int kSpans>() {
    add_variant(table, {{kDataTypeOf<T>, kHeight, kSpans}, depthwise_band<T, kHeight, kSpans>});
  });
}

}  // namespace onnxfuse::sm80_band
