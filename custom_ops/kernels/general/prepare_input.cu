// Applies a convolution's input layout, cast and prologue, for the kernels that cannot.
#include "kernels/device/divisor.hpp"
#include "kernels/device/launch.cuh"
#include "kernels/device/launch.hpp"
#include "kernels/device/vector.cuh"
#include "ops/conv_reference.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse {
namespace {

constexpr int kThreads = 256, kSide = 64;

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

// The prologue alone, 16 bytes to a thread.
template <class T>
__global__ void prepare_vectors(const __grid_constant__ ConvBuffers buffers, Activation activation,
                                Divisor runs, Divisor area, int count, int64_t pitch) {
  constexpr int kRun = 16 / sizeof(T);
  release_next_kernel();
  const int index = blockIdx.x * kThreads + threadIdx.x;
  int pixel = index;
  const int channel = runs.peel(pixel) * kRun;
  wait_for_inputs();
  if (index >= count) return;
  const auto x = Vector<T, kRun>::load(buffers.get<T>(Operand::kX) + pixel * pitch + channel);
  float values[kRun];
  const auto apply = [&](auto* vector, auto operation) {
    const auto operands =
        Vector<std::remove_cvref_t<decltype(*vector)>, kRun>::load(vector + channel);
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = operation(values[i], operands[i]);
  };
  const auto multiply = [](float a, float b) { return a * b; };
#pragma unroll
  for (int i = 0; i < kRun; ++i) values[i] = x[i];
  if (const float* scale = buffers.get<float>(Operand::kInputScale)) apply(scale, multiply);
  if (const float* shift = buffers.get<float>(Operand::kInputShift))
    apply(shift, [](float a, float b) { return a + b; });
  activate(activation, values, [](int) { return 0.f; });
  if (const T* gate = buffers.get<T>(Operand::kInputGate))
    apply(gate + int64_t{area.divide(pixel)} * runs.value() * kRun, multiply);
  Vector<T, kRun>::from_floats(values).store(buffers.output<T>() + int64_t{index} * kRun);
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
      return launch(prepare_vectors<T>, {dim3(ceil_div(int(vectors), kThreads)), dim3(kThreads)},
                    queue.device, queue.stream, buffers, problem.prologue.activation,
                    Divisor(row_bytes / 16), Divisor(problem.input_area()), int(vectors),
                    problem.input_pitch());
    const int64_t tiles = ceil_div<int64_t>(problem.channels, kSide) *
                          ceil_div<int64_t>(problem.input_area(), kSide) * problem.batch;
    launch(prepare_tiles<T>, {dim3(unsigned(std::min<int64_t>(tiles, 1 << 20))), dim3(kThreads)},
           queue.device, queue.stream, problem, buffers);
  });
}

}  // namespace onnxfuse
