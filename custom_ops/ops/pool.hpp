// The maximum or mean over a sliding window, or over all spatial positions.
#pragma once

#include <cfloat>
#include <cstdint>

#include "core/activation.hpp"
#include "core/data_type.hpp"
#include "core/device.hpp"

namespace onnxfuse {

enum class PoolMode { kMax, kAverage };

// The value of a pool that has seen nothing, and one step of it.
ONNXFUSE_PORTABLE float pool_start(PoolMode mode) { return mode == PoolMode::kMax ? -INFINITY : 0; }

ONNXFUSE_PORTABLE float pool_step(PoolMode mode, float pooled, float value) {
  return mode == PoolMode::kMax ? max_keeping_nan(pooled, value) : pooled + value;
}

// ONNX Runtime's maximum of a dilated window whose taps all miss the input.
constexpr float kEmptyMaximum = -FLT_MAX;

// The input positions first, first + dilation, and so on.
struct Taps {
  int first, count;
};

struct PoolAxis {
  int input = 1, output = 1, kernel = 1, stride = 1, dilation = 1, pad = 0;
  int counted_begin = 0, counted_end = 1;  // the positions that a mean divides by

  ONNXFUSE_PORTABLE Taps inside(int at) const { return between(at, 0, input); }
  ONNXFUSE_PORTABLE int counted(int at) const {
    return between(at, counted_begin, counted_end).count;
  }

  // The taps of the window for output position `at` that lie from `begin` up to `end`.
  ONNXFUSE_PORTABLE Taps between(int at, int begin, int end) const {
    const int start = at * stride - pad;
    const int skipped = taps_within(begin - start), reached = taps_within(end - start);
    return {start + skipped * dilation, reached - skipped};
  }

  ONNXFUSE_PORTABLE int taps_within(int distance) const {
    if (distance <= 0) return 0;
    const int taps = dilation == 1 ? distance : ceil_div(distance, dilation);
    return taps < kernel ? taps : kernel;
  }
};

struct Pool {
  DataType type = DataType::kFloat32;
  PoolMode mode = PoolMode::kMax;
  int64_t batch = 1, channels = 1;
  PoolAxis axes[3];  // depth, height, width
  const void* input = nullptr;
  void* output = nullptr;
  int64_t input_gap = 0, output_gap = 0;  // other channels between one pixel's and the next's

  int64_t input_pitch() const { return channels + input_gap; }
  int64_t output_pitch() const { return channels + output_gap; }

  double bytes() const {
    double inputs = 1, outputs = 1;
    for (const PoolAxis& axis : axes) inputs *= axis.input, outputs *= axis.output;
    return (inputs + outputs) * batch * channels * size_of(type);
  }
};

struct GlobalPool {
  DataType type = DataType::kFloat32;
  PoolMode mode = PoolMode::kMax;
  int64_t batch = 1, area = 1, channels = 1;
  const void* input = nullptr;
  void* output = nullptr;

  double bytes() const { return (area + 1.0) * batch * channels * size_of(type); }
};

const char* run_on_cpu(const Pool& pool);
const char* run_on_gpu(const Pool& pool, const Device& device, cudaStream_t stream);
const char* run_on_cpu(const GlobalPool& pool);
const char* run_on_gpu(const GlobalPool& pool, const Device& device, cudaStream_t stream);

}  // namespace onnxfuse
