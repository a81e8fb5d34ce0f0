#include "kernels/device/architecture.cuh"
#include "kernels/device/launch.cuh"
#include "kernels/general/direct.hpp"
#include "ops/bytes/reference.hpp"

namespace onnxfuse::direct {
namespace {

template <class T>
__global__ void conv(const __grid_constant__ ConvProblem problem,
                     const __grid_constant__ ConvBuffers buffers) {
  if constexpr (!kHasType<T>) return absent();
  release_next_kernel();
  wait_for_inputs();
  const int64_t count = problem.output_pixels() * problem.filters;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < count;
       i += int64_t{gridDim.x} * kThreads)
    write_element<T>(problem, buffers, i);
}

}  // namespace

Function function_for(DataType weights) {
  return with_type_or<int8_t>(weights, []<class T>(T) -> Function { return conv<T>; });
}

}  // namespace onnxfuse::direct
