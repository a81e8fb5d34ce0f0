// Applies a convolution's input layout, cast, prologue and padding, for the kernels that cannot.
#include "kernels/device/vector.cuh"
#include "kernels/memory/strips.cuh"
#include "ops/conv_reference.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse {
namespace {

using elementwise::Strips;

constexpr int kThreads = 256, kSide = 64, kSlabRuns = kThreads / kSide;

// Where the pixels of a padded sample come from.
struct Padding {
  Divisor sizes[3];  // with the margins
  int before[3], inputs[3];
  PadMode mode;  // zeros need no margins

  explicit Padding(const ConvProblem& problem)
      : mode(problem.pads_with_input() ? problem.pad_mode : PadMode::kZeros) {
    const ConvProblem padded = with_prepared_input(problem);
    for (int i = 0; i < 3; ++i) {
      sizes[i] = Divisor(padded.axes[i].input);
      before[i] = mode == PadMode::kZeros ? 0 : int(problem.margins(i).before);
      inputs[i] = int(problem.axes[i].input);
    }
  }

  // `peel(size, pixel)` is Divisor::peel(), or the same in 64 bits.
  template <class Int, class Peel> __device__ Int source(Int pixel, Peel peel) const {
    if (mode == PadMode::kZeros) return pixel;
    const int w = peel(sizes[2], pixel), h = peel(sizes[1], pixel);
    const auto inside = [&](int axis, int at) {
      return padded_position(mode, at - before[axis], inputs[axis]);
    };
    return (Int(inside(0, int(pixel))) * inputs[1] + inside(1, h)) * inputs[2] + inside(2, w);
  }

  __device__ int source(int pixel) const {
    return source(pixel, [](const Divisor& size, int& rest) { return size.peel(rest); });
  }

  __device__ int64_t source(int64_t pixel) const {
    return source(pixel, [](const Divisor& size, int64_t& rest) {
      const int at = int(rest % size.value());
      return rest /= size.value(), at;
    });
  }
};

// Any layout, type and size, through tiles of kSide pixels by kSide channels.
template <class T>
__global__ void prepare_tiles(const __grid_constant__ ConvProblem problem,
                              const __grid_constant__ ConvBuffers buffers,
                              const __grid_constant__ Padding padding, int64_t area) {
  if constexpr (!kHasType<T>) return absent();
  __shared__ float tile[kSide][kSide + 1];
  release_next_kernel();
  const int64_t across = ceil_div<int64_t>(problem.channels, kSide);
  const int64_t down = ceil_div<int64_t>(area, kSide);
  const int fast = threadIdx.x % kSide;
  wait_for_inputs();
  for (int64_t index = blockIdx.x; index < across * down * problem.batch; index += gridDim.x) {
    const int64_t sample = index / (across * down);
    const int64_t first_pixel = index / across % down * kSide,
                  first_channel = index % across * kSide;
#pragma unroll 2
    for (int slow = threadIdx.x / kSide; slow < kSide; slow += kThreads / kSide) {
      const int pixel = problem.channels_first_input ? fast : slow, channel = fast + slow - pixel;
      if (first_pixel + pixel < area && first_channel + channel < problem.channels)
        tile[pixel][channel] = prepared_input<T>(
            problem, buffers, sample, padding.source(first_pixel + pixel), first_channel + channel);
    }
    __syncthreads();
    T* to = buffers.output<T>() + (sample * area + first_pixel) * problem.channels + first_channel;
    for (int pixel = threadIdx.x / kSide; pixel < kSide; pixel += kThreads / kSide)
      if (first_pixel + pixel < area && first_channel + fast < problem.channels)
        to[pixel * problem.channels + fast] = T(tile[pixel][fast]);
    __syncthreads();
  }
}

// A prologue's operands. `read(vector, pitch)` gives a thread's run of a vector over the channels,
// of which each sample has its own, `pitch` elements after the last.
template <class T> struct PrologueOperands {
  static constexpr int kRun = 16 / sizeof(T);
  Activation activation;
  const float *scale, *shift, *slope, *frequency;
  const T* gate;
  int channels, affine_pitch;

  PrologueOperands(const ConvProblem& problem, const ConvBuffers& buffers)
      : activation(problem.prologue.activation),
        scale(buffers.get<float>(Operand::kInputScale)),
        shift(buffers.get<float>(Operand::kInputShift)),
        slope(buffers.get<float>(Operand::kInputSlope)),
        frequency(buffers.get<float>(Operand::kInputFrequency)),
        gate(buffers.get<T>(Operand::kInputGate)),
        channels(int(problem.channels)),
        affine_pitch(0) {
    if (const float* norm = buffers.get<float>(Operand::kInputNorm))
      scale = norm, shift = norm + channels, affine_pitch = 2 * channels;
  }

  // The thread's N values are `input(i)`, whole runs whose loads have started. The first operands
  // are asked for before any of them is used.
  template <int N, class Read, class Input>
  __device__ __forceinline__ void apply(float (&values)[N], Read read, Input input) const {
    const auto update = [&](auto function) {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = function(values[i], i % kRun);
    };
    const bool affine = scale || shift;
    Vector<float, kRun> factors, terms;
    Vector<T, kRun> gates = {};
#pragma unroll
    for (int i = 0; i < kRun; ++i) factors.words[i] = 1, terms.words[i] = -0.f;
    if (const float* first = affine ? scale : slope) factors = read(first, affine_pitch);
    if (const float* second = affine ? shift : frequency) terms = read(second, affine_pitch);
    if (gate) gates = read(gate, channels);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = input(i);
    if (affine) update([&](float x, int i) { return fmaf(x, factors[i], terms[i]); });

    // Those that follow most norms come before the jump table.
    using enum ActivationKind;
    const auto no_slope = [](int) { return 0.f; };
    if (activation.kind == kSilu) {
      activate({kSilu}, values, no_slope);
    } else if (activation.kind == kLeakyRelu) {
      activate({kLeakyRelu, activation.alpha}, values, no_slope);
    } else if (activation.is_snake()) {
      if (affine) factors = read(slope, 0), terms = read(frequency, 0);
      update([&](float x, int i) { return snake(x, factors[i], terms[i]); });
    } else {
      activate(activation, values, no_slope);
    }
    if (gate) update([&](float x, int i) { return x * gates[i]; });
  }
};

template <class T> struct Vectors {
  const T* x;
  T* y;
  PrologueOperands<T> prologue;
  Padding padding;
  Strips strips;
  int64_t sample_pitch;  // of X
  int pitch;
};

// A channels-last input of the weights' type. A thread takes the same 16 bytes of kPixels pixels.
template <class T, int kPixels>
__global__ void __launch_bounds__(kThreads, 4)
    prepare_vectors(const __grid_constant__ Vectors<T> p) {
  if constexpr (!kHasType<T>) return absent();
  constexpr int kRun = 16 / sizeof(T);
  release_next_kernel();
  if (!p.strips.has_work()) return;
  const Strips::Place place = p.strips.place();
  const int channel = place.vector * kRun, channels = p.prologue.channels;
  const T* from = p.x + place.sample * p.sample_pitch + channel;
  int sources[kPixels], all = 0;
#pragma unroll
  for (int i = 0; i < kPixels; ++i) all |= sources[i] = p.padding.source(p.strips.pixel(place, i));
  elementwise::wait_knowing(all);

  Vector<T, kRun> x[kPixels];
#pragma unroll
  for (int i = 0; i < kPixels; ++i)
    x[i] = Vector<T, kRun>::load(from + int64_t{sources[i]} * p.pitch);
  float values[kPixels * kRun];
  p.prologue.apply(
      values,
      [&]<class V>(const V* vector, int pitch) {
        return Vector<V, kRun>::load(vector + int64_t{place.sample} * pitch + channel);
      },
      [&](int i) { return x[i / kRun][i % kRun]; });
#pragma unroll
  for (int i = 0; i < kPixels; ++i) {
    const int pixel = place.sample * p.strips.area() + p.strips.pixel(place, i);
    if (p.strips.exists(place, i))
      Vector<T, kRun>::from_floats(values + i * kRun)
          .store(p.y + int64_t{pixel} * channels + channel);
  }
}

template <class T> struct Gather {
  const void* x;
  T* y;
  PrologueOperands<T> prologue;
  Padding padding;
  Divisor channels, area;
  int count;  // of elements
  int sample_stride, pixel_stride, channel_stride;
  // Where this is above 1, a block takes kSide pixels by kSlabRuns runs, and a pixel has so many
  // of those slabs. Otherwise it takes neighbouring runs, which may cross pixels.
  Divisor slabs;
};

// Any layout and type. A thread gathers one run of 16 bytes of the result, element by element, and
// L1 joins its reads to its neighbours'. The last run may end in the workspace's padding.
template <class T, class Input> __global__ void prepare_runs(const __grid_constant__ Gather<T> p) {
  if constexpr (!kHasType<T>) return absent();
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
  int channels[kRun], samples[kRun], sources[kRun];
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    samples[i] = min(first + i, p.count - 1);
    channels[i] = p.channels.peel(samples[i]);
    sources[i] = p.area.peel(samples[i]);
  }
  if (p.padding.mode != PadMode::kZeros) {
#pragma unroll
    for (int& source : sources) source = p.padding.source(source);
  }
  wait_for_inputs();
  if (first >= p.count) return;
  Input x[kRun];
#pragma unroll
  for (int i = 0; i < kRun; ++i)
    x[i] =
        static_cast<const Input*>(p.x)[samples[i] * p.sample_stride + sources[i] * p.pixel_stride +
                                       channels[i] * p.channel_stride];
  float values[kRun];
  p.prologue.apply(
      values,
      [&]<class V>(const V* vector, int pitch) {
        float operands[kRun];
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          operands[i] = float(vector[samples[i] * pitch + channels[i]]);
        return Vector<V, kRun>::from_floats(operands);
      },
      [&](int i) { return float(T(float(x[i]))); });
  Vector<T, kRun>::from_floats(values).store(p.y + first);
}

// `area` is a padded sample's, in both.
template <class T>
void launch_vectors(const ConvProblem& problem, const ConvBuffers& buffers, int64_t area,
                    const Queue& queue) {
  constexpr int kMostPixels = 4;
  const int64_t runs = problem.channels * sizeof(T) / 16;
  const bool several = elementwise::is_large(problem.batch * area * runs, queue.device) && area > 2;
  const Vectors<T> p{buffers.get<T>(Operand::kX),
                     buffers.output<T>(),
                     {problem, buffers},
                     Padding(problem),
                     Strips(problem.batch, area, runs, several ? kMostPixels : 1),
                     problem.input_area() * problem.input_pitch(),
                     int(problem.input_pitch())};
  launch(several ? prepare_vectors<T, kMostPixels> : prepare_vectors<T, 1>,
         p.strips.shape(queue.device), queue.device, queue.stream, p);
}

template <class T>
void launch_runs(const ConvProblem& problem, const ConvBuffers& buffers, int64_t area,
                 const Queue& queue) {
  constexpr int kRun = 16 / sizeof(T);
  const int channels = int(problem.channels), pixels = int(problem.batch * area);
  const bool planar = problem.channels_first_input;
  const int slabs = planar && channels % kRun == 0 ? ceil_div(channels, kSlabRuns * kRun) : 1;
  const Gather<T> gather{buffers.get(Operand::kX),
                         buffers.output<T>(),
                         {problem, buffers},
                         Padding(problem),
                         Divisor(channels),
                         Divisor(area),
                         pixels * channels,
                         int(problem.input_area() * problem.input_pitch()),
                         planar ? 1 : int(problem.input_pitch()),
                         planar ? int(problem.input_area()) : 1,
                         Divisor(slabs)};
  const int blocks =
      slabs > 1 ? ceil_div(pixels, kSide) * slabs : ceil_div(gather.count, kThreads * kRun);
  auto kernel =
      problem.types.input == DataType::kFloat32 ? prepare_runs<T, float> : prepare_runs<T, T>;
  if constexpr (std::is_same_v<T, __half>)
    if (problem.types.input == DataType::kUInt8) kernel = prepare_runs<T, uint8_t>;
  launch(kernel, {dim3(blocks), dim3(kThreads)}, queue.device, queue.stream, gather);
}

}  // namespace

void prepare_input(const Step& step, const Queue& queue) {
  const ConvProblem& problem = step.layer;
  ConvBuffers buffers = step.buffers;
  buffers[Operand::kY] = queue.workspace;
  const int64_t area = with_prepared_input(problem).input_area(), pixels = problem.batch * area;
  const int64_t row_bytes = problem.channels * size_of(problem.types.weights);
  with_type(problem.types.weights, [&]<class T>(T) {
    if (!problem.channels_first_input && problem.types.input == problem.types.weights &&
        problem.aligned && row_bytes % 16 == 0 && pixels * row_bytes / 16 < 1 << 30 &&
        problem.input_pitch() < 1 << 30)
      return launch_vectors<T>(problem, buffers, area, queue);
    // Runs that cross many planes would each use too little of a sector.
    if ((!problem.channels_first_input || problem.channels <= kSide || row_bytes % 16 == 0) &&
        (pixels + kSide) * problem.input_pitch() < 1 << 30)
      return launch_runs<T>(problem, buffers, area, queue);
    const int64_t tiles =
        ceil_div<int64_t>(problem.channels, kSide) * ceil_div<int64_t>(area, kSide) * problem.batch;
    launch(prepare_tiles<T>, {dim3(unsigned(std::min<int64_t>(tiles, 1 << 20))), dim3(kThreads)},
           queue.device, queue.stream, problem, buffers, Padding(problem), area);
  });
}

}  // namespace onnxfuse
