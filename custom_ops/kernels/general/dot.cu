// Small pointwise problems, such as convolutions on 1x1 maps. Latency is all that counts here, so
// a few lanes share each output's dot product and nothing is staged.
#include "core/error.hpp"
#include "kernels/device/launch.cuh"
#include "kernels/epilogue/general.cuh"
#include "plan/cost.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse {
namespace {

constexpr int kThreads = 256, kAtOnce = 8;

struct Params {
  OutputStage out;
  const void *input, *weights;
  Divisor filters;
  int outputs, channels, lane_shift, constant_weights;
};

template <class T, int kRun>
__global__ __launch_bounds__(kThreads) void dot(const __grid_constant__ Params p) {
  using Run = Vector<T, kRun>;
  release_next_kernel();
  const int thread = blockIdx.x * kThreads + threadIdx.x, output = thread >> p.lane_shift;
  const int lanes = 1 << p.lane_shift, lane = thread & (lanes - 1);
  int pixel = min(output, p.outputs - 1);
  const int filter = p.filters.peel(pixel);
  const auto load = [&](const void* matrix, int row, int first, Run(&to)[kAtOnce]) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int channel = first + (i * lanes + lane) * kRun;
      to[i] = channel < p.channels
                  ? Run::load(static_cast<const T*>(matrix) + int64_t{row} * p.channels + channel)
                  : Run{};
    }
  };
  if (!p.constant_weights) wait_for_inputs();
  Run weights[kAtOnce], inputs[kAtOnce];
  load(p.weights, filter, 0, weights);
  const float bias = p.out.bias_of(filter);
  wait_for_inputs();

  float parts[2] = {};
  for (int first = 0; first < p.channels; first += kAtOnce * lanes * kRun) {
    load(p.input, pixel, first, inputs);
    if (first > 0) load(p.weights, filter, first, weights);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * lanes * kRun >= p.channels) break;
#pragma unroll
      for (int j = 0; j < kRun; ++j) parts[j % 2] += inputs[i][j] * weights[i][j];
    }
  }
  float sum[1] = {parts[0] + parts[1]};
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    sum[0] += __shfl_xor_sync(~0u, sum[0], distance);
  if (lane != 0 || output >= p.outputs) return;
  sum[0] += bias;
  p.out.finish(
      sum, filter, [](int) { return 0; },
      [&] {
        Vector<T, 1> z[1] = {p.out.load_residual<T, 1>(pixel, filter)};
        p.out.combine(sum, z);
      });
  *p.out.output_at<T>(pixel, filter) = T(sum[0]);
}

class Dot final : public ConvKernel {
 public:
  // Each lane takes about `depth` loads of each operand.
  explicit Dot(int depth) : ConvKernel(join_text("dot_", depth)), depth_(depth) {}

  std::optional<double> predict(const ConvProblem& problem, const Device& device) const override {
    if (!problem.is_pointwise() || problem.groups != 1 || !problem.has_plain_input() ||
        !problem.has_32_bit_indices() || problem.output_pixels() * problem.filters > 1 << 20)
      return {};
    const int run = run_of(problem), lanes = 1 << lane_shift(problem);
    const double loads = ceil_div<int64_t>(problem.channels, lanes * run);
    const double warps = 1.0 * problem.output_pixels() * problem.filters * lanes / 32;
    const double per_sm = std::ceil(warps / 8 / device.multiprocessors) * 8;
    const double clocks = cost::overlapped(per_sm * (94 + loads * (0.86 + 3.3 / lanes + 2.1 * run)),
                                           std::ceil(loads / kAtOnce) * 1530 + loads * run * 0.9);
    return 0.8 + cost::overlapped(clocks / cost::kClocksPerMicrosecond,
                                  0.82 * cost::memory(problem, device));
  }

  void run(const ConvProblem& problem, const ConvBuffers& buffers, const Device& device,
           cudaStream_t stream) const override {
    const Params p{OutputStage(problem, buffers),
                   buffers.input,
                   buffers.weights,
                   Divisor(problem.filters),
                   int(problem.output_pixels() * problem.filters),
                   int(problem.channels),
                   lane_shift(problem),
                   problem.constant_weights};
    with_type(problem.type, [&](auto value) {
      using T = decltype(value);
      launch(run_of(problem) > 1 ? dot<T, 16 / sizeof(T)> : dot<T, 1>,
             {dim3(ceil_div(p.outputs << p.lane_shift, kThreads)), dim3(kThreads)}, device, stream,
             p);
    });
  }

 private:
  static int run_of(const ConvProblem& problem) {
    const int run = 16 / size_of(problem.type);
    return problem.aligned && problem.channels % run == 0 ? run : 1;
  }

  int lane_shift(const ConvProblem& problem) const {
    int shift = 0;
    while (shift < 5 && (depth_ * run_of(problem) << shift) < problem.channels) ++shift;
    return shift;
  }

  int depth_;
};

}  // namespace

void add_dot(KernelTable& table) {
  for (const int depth : {1, 3, kAtOnce}) table.push_back(std::make_unique<Dot>(depth));
}

}  // namespace onnxfuse
