#include "kernels/depthwise/strip.hpp"
#include "kernels/device/launch.cuh"
#include "kernels/epilogue/general.cuh"

namespace onnxfuse::strip {
namespace {

// With kShared, the filters of a run may share input channels, which are read one by one.
template <class T, int kRun, int kPixels, bool kShared> struct Strip {
  using Inputs = Vector<std::conditional_t<kShared, float, T>, kRun>;

  int channels[kRun];  // of each filter, counted from the first one's
  float sums[kPixels * kRun];

  __device__ __forceinline__ Inputs load(const T* from) const {
    if constexpr (kShared) {
      Inputs inputs;
#pragma unroll
      for (int j = 0; j < kRun; ++j) inputs.words[j] = float(from[channels[j]]);
      return inputs;
    } else {
      return Inputs::load(from);
    }
  }

  // Adds up to kCount taps of one class, from `tap` on. `from` is the first output's input for that
  // tap, at `position` on the axis. The window moves by kStep for each output.
  template <int kStep, int kCount>
  __device__ __forceinline__ void add(const Params& p, const T* from, unsigned position, int tap,
                                      const float* weights, int weight_step) {
    const auto has = [&](int u) { return tap + u * p.classes < p.axes[2].kernel; };
    constexpr int kLast = (kPixels - 1) * kStep;
    Inputs window[kLast + kCount];
    const auto fill = [&]<int kBegin, int kEnd>() {
#pragma unroll
      for (int i = kBegin; i < kEnd; ++i, from += p.window_step, position += p.input_step)
        window[i] = position < p.axes[2].input ? load(from) : Inputs{};
    };
    fill.template operator()<0, kLast + kFewTaps>();
    if (has(kFewTaps)) fill.template operator()<kLast + kFewTaps, kLast + kCount>();
#pragma unroll
    for (int u = 0; u < kCount; ++u, weights += weight_step) {
      if (u > 0 && !has(u)) break;
      const auto weight = Vector<float, kRun>::load(weights);
#pragma unroll
      for (int i = 0; i < kPixels * kRun; ++i)
        sums[i] += window[u + i / kRun * kStep][i % kRun] * weight[i % kRun];
    }
  }
};

template <class T, int kRun, int kPixels, bool kShared>
__global__ __launch_bounds__(kThreads, 2) void conv(const __grid_constant__ Params p) {
  if constexpr (!kHasType<T>) return absent();
  extern __shared__ __align__(16) float slab[];
  release_next_kernel();
  const int slab_filters = p.runs.value() * kRun, taps = p.taps.value();
  int block = blockIdx.x, lane = threadIdx.x;
  const int first_filter = p.slabs.peel(block) * slab_filters, run = p.runs.peel(lane);
  const int filter = first_filter + run * kRun, lanes = p.runs.divide(kThreads);
  if (!p.constant_weights) wait_for_inputs();
  const int count = min(slab_filters, p.out.filters - first_filter) * taps;
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += kThreads) {
    int column = i;
    const int tap = p.taps.peel(column);
    slab[tap * slab_filters + column] =
        float(static_cast<const T*>(p.weights)[first_filter * taps + i]);
  }
  Strip<T, kRun, kPixels, kShared> strip;
  const int channel = p.multiplier.divide(filter);
  float bias[kRun];
#pragma unroll
  for (int j = 0; j < kRun; ++j) {
    bias[j] = bias_of(p.out, filter + j);
    strip.channels[j] = p.multiplier.divide(filter + j) - channel;
  }
  __syncthreads();
  wait_for_inputs();
  if (filter >= p.out.filters || lane >= lanes) return;

  const WindowAxis &outer = p.axes[0], &middle = p.axes[1], &along = p.axes[2];
#pragma unroll 1
  for (int item = block * lanes + lane; item < p.items; item += p.item_step) {
    // A block takes neighbouring lines, whose shared inputs L1 then serves.
    int sample = item;
    const int y = p.lines.peel(sample);
    int segment = p.strips.peel(sample);
    const int z = p.planes.peel(sample), phase = p.spacing.peel(segment);
    const int x = segment * kPixels * p.spacing.value() + phase;
#pragma unroll
    for (int i = 0; i < kPixels * kRun; ++i) strip.sums[i] = bias[i % kRun];
#pragma unroll 1
    for (int t = 0; t < outer.kernel; ++t) {
#pragma unroll 1
      for (int r = 0; r < middle.kernel; ++r) {
        const unsigned d = z * outer.stride - outer.pad + t * outer.dilation;
        const unsigned h = y * middle.stride - middle.pad + r * middle.dilation;
        if (d >= outer.input || h >= middle.input) continue;
        const int line = sample * p.input_area + d * outer.input_pitch + h * middle.input_pitch;
#pragma unroll 1
        for (int first = 0; first < p.classes; ++first) {
#pragma unroll 1
          for (int s = first; s < along.kernel; s += p.window_taps * p.classes) {
            const int position = x * along.stride - along.pad + s * along.dilation;
            const int64_t pixel = line + int64_t{position} * along.input_pitch;
            const int tap = t * outer.tap_pitch + r * middle.tap_pitch + s * along.tap_pitch;
            const T* from = static_cast<const T*>(p.input) + pixel * p.channel_pitch + channel;
            const float* weights = slab + tap * slab_filters + run * kRun;
            const int weight_step = p.classes * along.tap_pitch * slab_filters;
            if (kPixels == kShortStrip && p.doubles)
              strip.template add<2, kFewTaps>(p, from, position, s, weights, weight_step);
            else
              strip.template add<1, window_taps(kPixels)>(p, from, position, s, weights,
                                                          weight_step);
          }
        }
      }
    }
    const int pixel = sample * p.output_area + z * outer.output_pitch + y * middle.output_pitch +
                      x * along.output_pitch;
    const int pixel_step = p.spacing.value() * along.output_pitch;
    store_runs<T, kRun>(p.out, strip.sums, filter, [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kPixels; ++i)
        if (x + i * p.spacing.value() < p.length) visit(i, pixel + i * pixel_step);
    });
  }
}

template <class T, int kRun, int kPixels, bool kShared> void add_strip(KernelTable& table) {
  add_variant(table, {kDataTypeOf<T>, kRun, kPixels, kShared, conv<T, kRun, kPixels, kShared>});
}

template <class T> void add_type(KernelTable& table) {
  add_strip<T, 4, kLongStrip, false>(table);
  add_strip<T, 4, kShortStrip, false>(table);
  add_strip<T, 4, kShortStrip, true>(table);
  add_strip<T, 1, kLongStrip, true>(table);
}

}  // namespace

void add_kernels(KernelTable& table) {
  add_type<__half>(table);
  add_type<__nv_bfloat16>(table);
  add_type<float>(table);
}

}  // namespace onnxfuse::strip
