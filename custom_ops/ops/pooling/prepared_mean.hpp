// A pool of clamp(x * scale + shift), rounded to x's type.
#pragma once

#include "ops/pool.hpp"

namespace onnxfuse {

struct PreparedMean {
  Pool pool;
  const float *scale, *shift;
  Clamp clamp;

  // One kernel takes the mean of 2x2 squares that lie in the input, 16 bytes at a time.
  bool has_kernel() const {
    const auto is_inside = [](const PoolAxis& axis, int kernel) {
      return axis.kernel == kernel && axis.stride == kernel && axis.dilation == 1 && !axis.pad &&
             axis.output == axis.input / kernel;
    };
    const void* const addresses[] = {pool.input, pool.output, scale, shift};
    uintptr_t bits = (pool.channels | pool.input_gap | pool.output_gap) * size_of(pool.type);
    for (const void* address : addresses) bits |= reinterpret_cast<uintptr_t>(address);
    return pool.mode == PoolMode::kAverage && scale && shift && bits % 16 == 0 &&
           is_inside(pool.axes[0], 1) && is_inside(pool.axes[1], 2) && is_inside(pool.axes[2], 2);
  }
};

const char* run_on_gpu(const PreparedMean& mean, const Device& device, cudaStream_t stream);

}  // namespace onnxfuse
