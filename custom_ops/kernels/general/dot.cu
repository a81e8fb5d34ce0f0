#include "kernels/device/launch.cuh"
#include "kernels/epilogue/general.cuh"
#include "kernels/general/dot.hpp"

namespace onnxfuse::dot {
namespace {

template <class T, int kRun>
__global__ __launch_bounds__(kThreads) void conv(const __grid_constant__ Params p) {
  if constexpr (!kHasType<T>) return absent();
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
  const float bias = bias_of(p.out, filter);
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
  store_runs<T, 1>(p.out, sum, filter, [&](auto visit) { visit(0, pixel); });
}

}  // namespace

Function function_for(DataType type, bool vectors) {
  return with_type(type,
                   [&]<class T>(T) { return vectors ? conv<T, 16 / sizeof(T)> : conv<T, 1>; });
}

}  // namespace onnxfuse::dot
