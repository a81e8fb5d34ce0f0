// The general kernel: one thread per output element. It is slow, and runs every valid problem.
#include "kernels/device/launch.cuh"
#include "ops/conv_reference.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse {
namespace {

constexpr int kThreads = 128;

template <class T>
__global__ void direct(const __grid_constant__ ConvProblem problem,
                       const __grid_constant__ ConvBuffers buffers) {
  release_next_kernel();
  wait_for_inputs();
  const int64_t count = problem.output_pixels() * problem.filters;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < count;
       i += int64_t{gridDim.x} * kThreads)
    convolve_element<T>(problem, buffers, i);
}

class Direct final : public ConvKernel {
 public:
  Direct() : ConvKernel("direct") {}

  // High enough that every tuned kernel comes first.
  std::optional<double> predict(const ConvProblem& problem, const Device&) const override {
    const double outputs = double(problem.output_pixels()) * problem.filters;
    return 50 + (1 + outputs / 1e4) * (problem.group_channels() + 2.0) * problem.taps();
  }

  void run(const ConvProblem& problem, const ConvBuffers& buffers, const Device& device,
           cudaStream_t stream) const override {
    const int64_t blocks = ceil_div<int64_t>(problem.output_pixels() * problem.filters, kThreads);
    with_type(problem.type, [&](auto value) {
      launch(direct<decltype(value)>,
             {dim3(unsigned(std::min<int64_t>(blocks, 1 << 20))), dim3(kThreads)}, device, stream,
             problem, buffers);
    });
  }
};

}  // namespace

void add_direct(KernelTable& table) { table.push_back(std::make_unique<Direct>()); }

}  // namespace onnxfuse
