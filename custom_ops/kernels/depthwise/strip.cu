// Depthwise convolution of any geometry, type and channel multiplier, on the ordinary FMA units.
//
// A block keeps the weights of a slab of filters in shared memory, as float32 by tap. A thread
// makes one run of filters for a strip of kPixels outputs, along the axis with the most taps.
//
// With stride s and dilation d on that axis, and g their common divisor, outputs d / g apart and
// taps s / g apart both read inputs s * d / g apart. So the outputs of a strip are that far apart,
// the taps fall into s / g classes, and for each class one window of inputs slides along the strip.
// A short strip has the registers for a window that moves by two instead, which at stride 2 saves a
// round of loads.
#include <algorithm>
#include <numeric>

#include "core/error.hpp"
#include "kernels/device/launch.cuh"
#include "kernels/epilogue/general.cuh"
#include "plan/cost.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse {
namespace {

constexpr int kThreads = 256, kMaxSharedBytes = 48 * 1024;
constexpr int kLongStrip = 8, kShortStrip = 4, kFewTaps = 3;

// The most taps that one window serves.
__host__ __device__ constexpr int window_taps(int pixels) { return pixels == kLongStrip ? 8 : 5; }

struct WindowAxis {
  int input, kernel, stride, dilation, pad;
  int input_pitch, output_pitch, tap_pitch;  // in pixels, and in taps
};

struct Params {
  OutputStage out;
  const void *input, *weights;
  WindowAxis axes[3];  // the strips lie along the last
  int channel_pitch, input_area, output_area, constant_weights;
  int length, classes, input_step;        // the strips' axis: its outputs, and as above
  int64_t window_step;                    // input_step in elements
  int doubles, window_taps;               // the window moves by two; the most taps that it serves
  Divisor spacing;                        // of a strip's outputs
  Divisor multiplier, taps, slabs, runs;  // runs per slab
  Divisor planes, lines, strips;          // how many on each axis
  int items, item_step;                   // strips in all, and between a thread's
};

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
__global__ __launch_bounds__(kThreads, 2) void depthwise(const __grid_constant__ Params p) {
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
    bias[j] = p.out.bias_of(filter + j);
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
    const auto exists = [&](int i) { return x + i * p.spacing.value() < p.length; };
    p.out.finish(
        strip.sums, filter, [](int i) { return i % kRun; },
        [&] {
          Vector<T, kRun> z[kPixels] = {};
#pragma unroll
          for (int i = 0; i < kPixels; ++i)
            if (exists(i)) z[i] = p.out.load_residual<T, kRun>(pixel + i * pixel_step, filter);
          p.out.combine(strip.sums, z);
        });
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      const auto result = Vector<T, kRun>::from_floats(strip.sums + i * kRun);
      if (exists(i)) result.store(p.out.output_at<T>(pixel + i * pixel_step, filter));
    }
  }
}

// The geometry, or nothing if a strip's reach does not fit in 32 bits.
std::optional<Params> plan_strips(const ConvProblem& problem, int pixels) {
  WindowAxis axes[3];
  for (int i = 2, inputs = 1, outputs = 1, taps = 1; i >= 0; --i) {
    const auto [input, output, kernel, stride, dilation, pad] = problem.axes[i];
    axes[i] = {int(input), int(kernel), int(stride), int(dilation),
               int(pad),   inputs,      outputs,     taps};
    inputs *= int(input), outputs *= int(output), taps *= int(kernel);
  }
  int order[3] = {0, 1, 2};
  std::ranges::stable_sort(order, {}, [&](int i) { return axes[i].kernel; });
  const Axis& along = problem.axes[order[2]];
  const int64_t common = std::gcd(along.stride, along.dilation);
  int64_t spacing = along.dilation / common, classes = along.stride / common;
  // Where the strips would be mostly empty, each tap is a class of its own.
  if (spacing > 1 && 2 * along.output <= pixels * spacing) spacing = 1, classes = along.kernel;
  if (4 * pixels * spacing * along.stride > 1 << 28) return {};
  const bool doubles = pixels == kShortStrip && along.stride == 2 && along.dilation == 1;
  Params p{.axes = {axes[order[0]], axes[order[1]], axes[order[2]]},
           .channel_pitch = int(problem.input_pitch()),
           .input_area = int(problem.input_area()),
           .output_area = int(problem.output_area()),
           .constant_weights = problem.constant_weights,
           .length = int(along.output),
           .classes = doubles ? 1 : int(std::min(classes, along.kernel)),
           .input_step = doubles ? 1 : int(spacing * along.stride),
           .doubles = doubles,
           .window_taps = doubles ? kFewTaps : window_taps(pixels),
           .spacing = Divisor(spacing),
           .multiplier = Divisor(problem.group_filters()),
           .taps = Divisor(problem.taps()),
           .planes = Divisor(problem.axes[order[0]].output),
           .lines = Divisor(problem.axes[order[1]].output)};
  p.window_step = int64_t{p.input_step} * p.axes[2].input_pitch * p.channel_pitch;
  const int64_t segment = pixels * spacing;
  p.strips = Divisor(along.output / segment * spacing + std::min(along.output % segment, spacing));
  p.items = int(problem.output_pixels() / along.output) * p.strips.value();
  return p;
}

struct Variant {
  DataType type;
  int run, pixels;
  bool shared;
};

class Depthwise final : public ConvKernel {
 public:
  Depthwise(const Variant& variant, void (*function)(Params))
      : ConvKernel(join_text("depthwise_", name_of(variant.type), "_x", variant.run,
                             variant.shared && variant.run > 1 ? "_multiplier" : "",
                             variant.pixels == kShortStrip ? "_short" : "")),
        variant_(variant),
        function_(function) {}

  std::optional<double> predict(const ConvProblem& problem, const Device& device) const override {
    const auto p = accepts(problem) ? plan_strips(problem, variant_.pixels) : std::nullopt;
    if (!p) return {};
    const int taps = p->axes[2].kernel, classes = p->classes;
    const double windows =
        1.0 * problem.taps() / taps * classes * ceil_div(ceil_div(taps, classes), p->window_taps);
    const double load = 2.6 + (variant_.run == 1 ? 18 : variant_.shared ? 12 : 2.1);
    const double strip = problem.taps() * (variant_.pixels * variant_.run + load) +
                         windows * ((variant_.pixels << p->doubles) * load + 120) +
                         54 * variant_.run + 130;
    const double threads = 1.0 * p->items * problem.filters / variant_.run / device.multiprocessors;
    const double latency =
        windows * (93 + 530 * variant_.pixels / kLongStrip) + 1.9 * strip + 17 * problem.taps();
    const double clocks = cost::overlapped(threads * strip / 82, latency);
    return 1.8 + cost::overlapped(clocks / cost::kClocksPerMicrosecond,
                                  (1 + 0.03 * p->classes) * cost::memory(problem, device));
  }

  void run(const ConvProblem& problem, const ConvBuffers& buffers, const Device& device,
           cudaStream_t stream) const override {
    Params p = plan_strips(problem, variant_.pixels).value();
    p.out = OutputStage(problem, buffers), p.input = buffers.input, p.weights = buffers.weights;
    const int runs = runs_per_slab(problem), lanes = kThreads / runs;
    const int slabs = ceil_div(int(problem.filters), runs * variant_.run);
    p.slabs = Divisor(slabs), p.runs = Divisor(runs);
    // Long-lived blocks load their weights less often, and short-lived ones end more evenly.
    const int per_sm = variant_.run > 1 && problem.taps() > 9 ? 2 : 16;
    const int blocks =
        std::clamp(device.multiprocessors * per_sm / slabs, 1, ceil_div(p.items, lanes));
    p.item_step = blocks * lanes;
    launch(function_,
           {dim3(blocks * slabs), dim3(kThreads), runs * variant_.run * p.taps.value() * 4}, device,
           stream, p);
  }

 private:
  bool accepts(const ConvProblem& problem) const {
    if (problem.type != variant_.type || problem.input_type != variant_.type ||
        problem.group_channels() != 1 || problem.transposed || problem.channels_first_input ||
        problem.prologue.any() || !problem.has_32_bit_indices() || runs_per_slab(problem) == 0 ||
        problem.output_pixels() * problem.filters / variant_.run > 1LL << 32)
      return false;
    return variant_.run == 1 || (problem.aligned && problem.filters % variant_.run == 0 &&
                                 variant_.shared == (problem.group_filters() > 1));
  }

  // A slab is at most 256 bytes of a pixel, less if its weights would not fit, and all are alike.
  int runs_per_slab(const ConvProblem& problem) const {
    const int64_t runs = ceil_div<int64_t>(problem.filters, variant_.run);
    const int64_t most =
        std::min<int64_t>(256 / size_of(problem.type), kMaxSharedBytes / 4 / problem.taps()) /
        variant_.run;
    return most == 0 ? 0 : int(ceil_div(runs, ceil_div(runs, most)));
  }

  Variant variant_;
  void (*function_)(Params);
};

template <class T, int kRun, int kPixels, bool kShared> void add_variant(KernelTable& table) {
  table.push_back(std::make_unique<Depthwise>(Variant{kDataTypeOf<T>, kRun, kPixels, kShared},
                                              depthwise<T, kRun, kPixels, kShared>));
}

template <class T> void add_type(KernelTable& table) {
  add_variant<T, 4, kLongStrip, false>(table);
  add_variant<T, 4, kShortStrip, false>(table);
  add_variant<T, 4, kShortStrip, true>(table);
  add_variant<T, 1, kLongStrip, true>(table);
}

}  // namespace

void add_depthwise(KernelTable& table) {
  add_type<__half>(table);
  add_type<__nv_bfloat16>(table);
  add_type<float>(table);
}

}  // namespace onnxfuse
