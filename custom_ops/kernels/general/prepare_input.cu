// Applies a convolution's input layout, cast and prologue, for the kernels that cannot.
#include "kernels/device/divisor.hpp"
#include "kernels/device/launch.cuh"
#include "kernels/device/launch.hpp"
#include "kernels/device/vector.cuh"
#include "ops/conv_reference.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse {
namespace {

constexpr int kThreads = 256, kSide = 64, kSlabRuns = kThreads / kSide;

// Any layout, type and size, through tiles of kSide pixels by kSide channels.
template <class T>
__global__ void prepare_tiles(const __grid_constant__ ConvProblem problem,
                              const __grid_constant__ ConvBuffers buffers) {
  __shared__ float tile[kSide][kSide + 1];
  release_next_kernel();
  const int64_t area = problem.input_area(), across = ceil_div<int64_t>(problem.channels, kSide);
  const int64_t down = ceil_div<int64_t>(area, kSide);
  const int fast = threadIdx.x % kSide;
  wait_for_inputs();
  for (int64_t index = blockIdx.x; index < across * down * problem.batch; index += gridDim.x) {
    const int64_t sample = index / (across * down);
    const int64_t first_pixel = index / across % down * kSide,
                  first_channel = index % across * kSide;
#pragma unroll 4
    for (int slow = threadIdx.x / kSide; slow < kSide; slow += kThreads / kSide) {
      const int pixel = problem.channels_first_input ? fast : slow, channel = fast + slow - pixel;
      if (first_pixel + pixel < area && first_channel + channel < problem.channels)
        tile[pixel][channel] = prepared_input<T>(problem, buffers, sample, first_pixel + pixel,
                                                 first_channel + channel);
    }
    __syncthreads();
    T* to = buffers.output<T>() + (sample * area + first_pixel) * problem.channels + first_channel;
    for (int pixel = threadIdx.x / kSide; pixel < kSide; pixel += kThreads / kSide)
      if (first_pixel + pixel < area && first_channel + fast < problem.channels)
        to[pixel * problem.channels + fast] = T(tile[pixel][fast]);
    __syncthreads();
  }
}

// Applies the prologue to a thread's runs of values. `read(vector, gates, run)` gives a run's
// elements of a vector over the channels, or with `gates` of one such vector for each sample.
template <class T, int N, class Read>
__device__ __forceinline__ void apply_prologue(const ConvBuffers& buffers,
                                               const Activation& activation, float (&values)[N],
                                               Read read) {
  const auto apply = [&](auto* vector, bool gates, auto operation) {
    constexpr int kRun = 16 / sizeof(T);
#pragma unroll
    for (int first = 0; first < N; first += kRun) {
      const auto operands = read(vector, gates, first / kRun);
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[first + i] = operation(values[first + i], operands[i]);
    }
  };
  const auto multiply = [](float a, float b) { return a * b; };
  if (const float* scale = buffers.get<float>(Operand::kInputScale)) apply(scale, false, multiply);
  if (const float* shift = buffers.get<float>(Operand::kInputShift))
    apply(shift, false, [](float a, float b) { return a + b; });
  activate(activation, values, [](int) { return 0.f; });
  if (const T* gate = buffers.get<T>(Operand::kInputGate)) apply(gate, true, multiply);
}

// The prologue alone. A thread takes the same 16 bytes of kPixels pixels, which share its operands.
template <class T, int kPixels>
__global__ __launch_bounds__(kThreads,
                             4) void prepare_vectors(const __grid_constant__ ConvBuffers buffers,
                                                     Activation activation, Divisor runs,
                                                     Divisor area, int pixels, int64_t pitch) {
  constexpr int kRun = 16 / sizeof(T);
  release_next_kernel();
  int first = blockIdx.x * kThreads + threadIdx.x;
  const int channel = runs.peel(first) * kRun;
  const int64_t channels = runs.value() * kRun;
  first *= kPixels;
  const auto pixel_of = [&](int i) { return min(first + i, pixels - 1); };
  wait_for_inputs();
  if (first >= pixels) return;
  Vector<T, kRun> x[kPixels];
#pragma unroll
  for (int i = 0; i < kPixels; ++i)
    x[i] = Vector<T, kRun>::load(buffers.get<T>(Operand::kX) + pixel_of(i) * pitch + channel);
  float values[kPixels * kRun];
#pragma unroll
  for (int i = 0; i < kPixels * kRun; ++i) values[i] = x[i / kRun][i % kRun];
  apply_prologue<T>(buffers, activation, values, [&]<class V>(const V* vector, bool gates, int i) {
    if (gates) vector += area.divide(pixel_of(i)) * channels;
    return Vector<V, kRun>::load(vector + channel);
  });
#pragma unroll
  for (int i = 0; i < kPixels; ++i)
    if (first + i < pixels)
      Vector<T, kRun>::from_floats(values + i * kRun)
          .store(buffers.output<T>() + (first + i) * channels + channel);
}

struct Gather {
  Activation activation;
  Divisor channels, area;
  int count;  // of elements
  int pixel_stride, channel_stride;
  int sample_gap;  // from the end of a sample's pixels to the next one's first
  // Where this is above 1, a block takes kSide pixels by kSlabRuns runs, and a pixel has so many
  // of those slabs. Otherwise it takes neighbouring runs, which may cross pixels.
  Divisor slabs;
};

// Any layout and type. A thread gathers one run of 16 bytes of the result, element by element, and
// L1 joins its reads to its neighbours'. The last run may end in the workspace's padding.
template <class T, class Input>
__global__ void prepare_runs(const __grid_constant__ ConvBuffers buffers,
                             const __grid_constant__ Gather p) {
  constexpr int kRun = 16 / sizeof(T);
  release_next_kernel();
  int first = (blockIdx.x * kThreads + threadIdx.x) * kRun;
  if (p.slabs.value() > 1) {
    int block = blockIdx.x;
    const int channel = (p.slabs.peel(block) * kSlabRuns + threadIdx.x % kSlabRuns) * kRun;
    first = channel < p.channels.value()
                ? (block * kSide + threadIdx.x / kSlabRuns) * p.channels.value() + channel
                : p.count;
  }
  wait_for_inputs();
  if (first >= p.count) return;
  int channels[kRun], samples[kRun];
  Input x[kRun];
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    int pixel = min(first + i, p.count - 1);
    channels[i] = p.channels.peel(pixel), samples[i] = p.area.divide(pixel);
    x[i] = buffers.get<Input>(Operand::kX)[pixel * p.pixel_stride + samples[i] * p.sample_gap +
                                           channels[i] * p.channel_stride];
  }
  float values[kRun];
#pragma unroll
  for (int i = 0; i < kRun; ++i) values[i] = float(T(x[i]));
  apply_prologue<T>(buffers, p.activation, values, [&](auto* vector, bool gates, int) {
    Vector<float, kRun> operands;
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      operands.words[i] =
          float(vector[(gates ? samples[i] * p.channels.value() : 0) + channels[i]]);
    return operands;
  });
  Vector<T, kRun>::from_floats(values).store(buffers.output<T>() + first);
}

template <class T>
void launch_vectors(const ConvProblem& problem, const ConvBuffers& buffers, const Queue& queue) {
  constexpr int kMostPixels = 4;
  const int pixels = int(problem.input_pixels()), runs = int(problem.channels * sizeof(T) / 16);
  const Device& device = queue.device;
  const bool fills_device =
      pixels * runs > device.multiprocessors * device.threads_per_multiprocessor();
  const int threads = ceil_div(pixels, fills_device ? kMostPixels : 1) * runs;
  launch(fills_device ? prepare_vectors<T, kMostPixels> : prepare_vectors<T, 1>,
         {dim3(ceil_div(threads, kThreads)), dim3(kThreads)}, device, queue.stream, buffers,
         problem.prologue.activation, Divisor(runs), Divisor(problem.input_area()), pixels,
         problem.input_pitch());
}

template <class T>
void launch_runs(const ConvProblem& problem, const ConvBuffers& buffers, const Queue& queue) {
  constexpr int kRun = 16 / sizeof(T);
  const int channels = int(problem.channels), area = int(problem.input_area());
  const int pixels = int(problem.input_pixels());
  const bool planar = problem.channels_first_input;
  const int slabs = planar && channels % kRun == 0 ? ceil_div(channels, kSlabRuns * kRun) : 1;
  const Gather gather{problem.prologue.activation,
                      Divisor(channels),
                      Divisor(area),
                      pixels * channels,
                      planar ? 1 : int(problem.input_pitch()),
                      planar ? area : 1,
                      planar ? (channels - 1) * area : 0,
                      Divisor(slabs)};
  const int blocks =
      slabs > 1 ? ceil_div(pixels, kSide) * slabs : ceil_div(gather.count, kThreads * kRun);
  launch(problem.types.input == DataType::kFloat32 ? prepare_runs<T, float> : prepare_runs<T, T>,
         {dim3(blocks), dim3(kThreads)}, queue.device, queue.stream, buffers, gather);
}

}  // namespace

void prepare_input(const Step& step, const Queue& queue) {
  const ConvProblem& problem = step.layer;
  ConvBuffers buffers = step.buffers;
  buffers[Operand::kY] = queue.workspace;
  const int64_t row_bytes = problem.channels * size_of(problem.types.weights);
  const int64_t vectors = problem.input_pixels() * row_bytes / 16;
  with_type(problem.types.weights, [&](auto value) {
    using T = decltype(value);
    if (!problem.channels_first_input && problem.types.input == problem.types.weights &&
        problem.aligned && row_bytes % 16 == 0 && vectors < 1 << 30)
      return launch_vectors<T>(problem, buffers, queue);
    // Runs that cross many planes would each use too little of a sector.
    if ((!problem.channels_first_input || problem.channels <= kSide || row_bytes % 16 == 0) &&
        (problem.input_pixels() + kSide) * problem.input_pitch() < 1 << 30)
      return launch_runs<T>(problem, buffers, queue);
    const int64_t tiles = ceil_div<int64_t>(problem.channels, kSide) *
                          ceil_div<int64_t>(problem.input_area(), kSide) * problem.batch;
    launch(prepare_tiles<T>, {dim3(unsigned(std::min<int64_t>(tiles, 1 << 20))), dim3(kThreads)},
           queue.device, queue.stream, problem, buffers);
  });
}

}  // namespace onnxfuse
