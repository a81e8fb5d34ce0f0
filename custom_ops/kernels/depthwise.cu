// Depthwise convolution of any geometry, type and channel multiplier, on the ordinary FMA units.
//
// A block keeps the weights of a slab of filters in shared memory, as float32 by tap. A thread
// makes one run of filters for kPixels neighbouring outputs, and L1 serves the re-reads.
#include "conv/cost.hpp"
#include "conv/kernel.hpp"
#include "core/error.hpp"
#include "kernels/epilogue.cuh"
#include "kernels/launch.cuh"

namespace onnxfuse {
namespace {

constexpr int kThreads = 256, kPixels = 4, kMaxSharedBytes = 48 * 1024;

struct Params {
  OutputStage out;
  const void *input, *weights;
  int input_size[3], kernel[3], stride[3], dilation[3], pad[3];
  int channels, constant_weights;
  Divisor multiplier, taps, slabs, runs, strips;  // runs per slab; strips per output row
  int items, item_step;                           // strips in all, and between a thread's
};

// With kShared, the filters of a run may share input channels, which are read one by one.
template <class T, int kRun, bool kShared>
__device__ __forceinline__ void accumulate_row(const Params& p, const T* row, int left, int filter,
                                               const float* weights,
                                               float (&sums)[kPixels * kRun]) {
  const int slab_filters = p.runs.value() * kRun;
#pragma unroll 3
  for (int s = 0; s < p.kernel[2]; ++s) {
    const auto weight = Vector<float, kRun>::load(weights + s * slab_filters);
    float inputs[kPixels][kRun];
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      const int x = left + i * p.stride[2] + s * p.dilation[2];
      const bool inside = unsigned(x) < p.input_size[2];
      const T* from = row + int64_t{x} * p.channels;
      if constexpr (kShared) {
#pragma unroll
        for (int j = 0; j < kRun; ++j)
          inputs[i][j] = inside ? float(from[p.multiplier.divide(filter + j)]) : 0.f;
      } else {
        const auto run = inside ? Vector<T, kRun>::load(from + filter) : Vector<T, kRun>{};
#pragma unroll
        for (int j = 0; j < kRun; ++j) inputs[i][j] = run[j];
      }
    }
#pragma unroll
    for (int i = 0; i < kPixels * kRun; ++i)
      sums[i] += inputs[i / kRun][i % kRun] * weight[i % kRun];
  }
}

template <class T, int kRun, bool kShared>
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
  float bias[kRun];
#pragma unroll
  for (int j = 0; j < kRun; ++j) bias[j] = p.out.bias_of(filter + j);
  __syncthreads();
  wait_for_inputs();
  if (filter >= p.out.filters || lane >= lanes) return;

  for (int item = block * lanes + lane; item < p.items; item += p.item_step) {
    int sample = item;
    const int x = p.strips.peel(sample) * kPixels, width = p.out.extents[2].value();
    const int pixel = sample * width + x;
    const int y = p.out.extents[1].peel(sample), z = p.out.extents[0].peel(sample);
    float sums[kPixels * kRun];
#pragma unroll
    for (int i = 0; i < kPixels * kRun; ++i) sums[i] = bias[i % kRun];
#pragma unroll 1
    for (int t = 0; t < p.kernel[0]; ++t) {
#pragma unroll 1
      for (int r = 0; r < p.kernel[1]; ++r) {
        const unsigned d = z * p.stride[0] - p.pad[0] + t * p.dilation[0];
        const unsigned h = y * p.stride[1] - p.pad[1] + r * p.dilation[1];
        if (d >= p.input_size[0] || h >= p.input_size[1]) continue;
        const int first = ((sample * p.input_size[0] + d) * p.input_size[1] + h) * p.input_size[2];
        accumulate_row<T, kRun, kShared>(
            p, static_cast<const T*>(p.input) + int64_t{first} * p.channels,
            x * p.stride[2] - p.pad[2], filter,
            slab + (t * p.kernel[1] + r) * p.kernel[2] * slab_filters + run * kRun, sums);
      }
    }
    p.out.finish(
        sums, filter, [](int i) { return i % kRun; },
        [&] {
          Vector<T, kRun> z[kPixels] = {};
#pragma unroll
          for (int i = 0; i < kPixels; ++i)
            if (x + i < width) z[i] = p.out.load_residual<T, kRun>(pixel + i, filter);
          p.out.combine(sums, z);
        });
#pragma unroll
    for (int i = 0; i < kPixels; ++i)
      if (x + i < width)
        Vector<T, kRun>::from_floats(sums + i * kRun).store(p.out.output_at<T>(pixel + i, filter));
  }
}

struct Variant {
  DataType type;
  int run;
  bool shared;
};

class Depthwise final : public ConvKernel {
 public:
  Depthwise(const Variant& variant, void (*function)(Params))
      : ConvKernel(join_text("depthwise_", name_of(variant.type), "_x", variant.run,
                             variant.shared && variant.run > 1 ? "_multiplier" : "")),
        variant_(variant),
        function_(function) {}

  std::optional<double> predict(const ConvProblem& problem, const Device& device) const override {
    if (problem.type != variant_.type || problem.group_channels() != 1 || problem.transposed ||
        !problem.has_plain_input() || !problem.has_32_bit_indices() ||
        runs_per_slab(problem) == 0 ||
        problem.output_pixels() * problem.filters / variant_.run > 1LL << 32)
      return {};
    if (variant_.run > 1 && (!problem.aligned || problem.filters % variant_.run != 0 ||
                             variant_.shared != (problem.group_filters() > 1)))
      return {};
    const double outputs = 1.0 * problem.output_pixels() * problem.filters / device.multiprocessors;
    const double per_tap = variant_.run == 1 ? 23 : variant_.shared ? 9 : 4.5;
    const double rows =
        problem.axes[0].kernel * problem.axes[1].kernel * std::ceil(problem.axes[2].kernel / 3.0);
    const double clocks =
        cost::overlapped(outputs * (problem.taps() * per_tap + 10) / 90, rows * 1100);
    return 2 +
           cost::overlapped(clocks / cost::kClocksPerMicrosecond, cost::memory(problem, device));
  }

  void run(const ConvProblem& problem, const ConvBuffers& buffers, const Device& device,
           cudaStream_t stream) const override {
    Params p{OutputStage(problem, buffers), buffers.input, buffers.weights};
    for (int i = 0; i < 3; ++i) {
      const Axis& axis = problem.axes[i];
      p.input_size[i] = int(axis.input), p.kernel[i] = int(axis.kernel), p.pad[i] = int(axis.pad);
      p.stride[i] = int(axis.stride), p.dilation[i] = int(axis.dilation);
    }
    const int runs = runs_per_slab(problem), lanes = kThreads / runs;
    const int slabs = ceil_div(int(problem.filters), runs * variant_.run);
    p.channels = int(problem.channels), p.constant_weights = problem.constant_weights;
    p.multiplier = Divisor(problem.group_filters()), p.taps = Divisor(problem.taps());
    p.slabs = Divisor(slabs), p.runs = Divisor(runs);
    p.strips = Divisor(ceil_div<int64_t>(problem.axes[2].output, kPixels));
    p.items = int(problem.output_pixels() / problem.axes[2].output) * p.strips.value();
    const int blocks =
        std::min(ceil_div(p.items, lanes), ceil_div(device.multiprocessors * 16, slabs));
    p.item_step = blocks * lanes;
    launch(function_,
           {dim3(blocks * slabs), dim3(kThreads), runs * variant_.run * p.taps.value() * 4}, device,
           stream, p);
  }

 private:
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

template <class T> void add_type(KernelTable& table) {
  constexpr int kRun = 16 / sizeof(T);
  table.push_back(
      std::make_unique<Depthwise>(Variant{kDataTypeOf<T>, kRun, false}, depthwise<T, kRun, false>));
  table.push_back(
      std::make_unique<Depthwise>(Variant{kDataTypeOf<T>, 4, true}, depthwise<T, 4, true>));
  table.push_back(
      std::make_unique<Depthwise>(Variant{kDataTypeOf<T>, 1, true}, depthwise<T, 1, true>));
}

}  // namespace

void add_depthwise(KernelTable& table) {
  add_type<__half>(table);
  add_type<__nv_bfloat16>(table);
  add_type<float>(table);
}

}  // namespace onnxfuse
