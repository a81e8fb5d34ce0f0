// The epilogue of every tuned convolution kernel, on a handful of values at a time.
#pragma once

#include "kernels/device/fast_divide.cuh"
#include "kernels/device/vector.cuh"
#include "kernels/epilogue/common.cuh"
#include "ops/conv.hpp"

namespace onnxfuse {

// Hides a value's origin from the optimizer, which would otherwise hoist the arithmetic of rare
// branches out of the loops around them and spill the sums to make room for it.
template <class Word> __device__ __forceinline__ Word opaque(Word value) {
  asm volatile("" : "+r"(reinterpret_cast<uint32_t&>(value)));
  return value;
}

// Everything after the sum, as one kernel parameter. Kernels start their sums from the bias.
struct OutputStage {
  CommonEpilogue common;
  void* output;
  const void* residual;
  const float *bias, *scale, *shift, *slopes[2];
  Activation activations[2];
  Residual join;
  int begin_step, end_step;  // step 0 is the first activation; step 1 the residual and the second
  int filters, broadcast, residual_pitch, output_pitch;
  Divisor extents[3];           // of the output
  int64_t residual_strides[4];  // sample, depth, height, width

  OutputStage() = default;
  OutputStage(const ConvProblem& problem, const ConvBuffers& buffers)
      : common(problem.epilogue),
        output(buffers.output),
        residual(buffers.epilogue.residual),
        bias(buffers.epilogue.bias),
        scale(buffers.epilogue.scale),
        shift(buffers.epilogue.shift),
        slopes{buffers.epilogue.slope, buffers.epilogue.slope2},
        activations{problem.epilogue.first, problem.epilogue.second},
        join(problem.epilogue.residual),
        begin_step(activations[0].kind == ActivationKind::kIdentity),
        end_step(1 + (join != Residual::kNone || activations[1].kind != ActivationKind::kIdentity)),
        filters(int(problem.filters)),
        broadcast(problem.residual_broadcast),
        residual_pitch(int(problem.residual_pitch())),
        output_pitch(int(problem.output_pitch())) {
    int64_t stride = broadcast & kChannelAxis ? 1 : filters;
    for (int i = 2; i >= 0; --i) {
      extents[i] = Divisor(problem.axes[i].output);
      const bool repeats = broadcast & (kDepthAxis << i);
      residual_strides[i + 1] = repeats ? 0 : stride;
      if (!repeats) stride *= problem.axes[i].output;
    }
    residual_strides[0] = broadcast & kBatchAxis ? 0 : stride;
  }

  template <class T> __device__ __forceinline__ T* output_at(int pixel, int filter) const {
    return static_cast<T*>(output) + int64_t(pixel) * output_pitch + filter;
  }

  __device__ __forceinline__ float bias_of(int filter) const {
    return bias && filter < filters ? bias[filter] : 0.f;
  }

  // The residual of N neighbouring filters of one pixel, of which `count` exist. `aligned` says
  // that all exist and can be one access.
  template <class T, int N>
  __device__ __forceinline__ Vector<T, N> load_residual(int pixel, int filter, bool aligned = true,
                                                        int count = N) const {
    pixel = opaque(pixel), filter = opaque(filter);
    int64_t offset = int64_t(pixel) * residual_pitch;
    if (broadcast) {
      offset = extents[2].peel(pixel) * residual_strides[3];
      offset += extents[1].peel(pixel) * residual_strides[2];
      offset += extents[0].peel(pixel) * residual_strides[1];
      offset += pixel * residual_strides[0];
    }
    const T* row = static_cast<const T*>(residual) + offset;
    const int step = broadcast & kChannelAxis ? 0 : 1;
    if (aligned && step) return Vector<T, N>::load(row + filter);
    float values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = i < count ? float(row[(filter + i) * step]) : 0.f;
    return Vector<T, N>::from_floats(values);
  }

  // Turns biased sums into results. Value i belongs to the filter `first + offset_of(i)`, which may
  // lie past the last. `join_with()` must pass the values and their residuals to combine().
  // The steps share one copy of the activations' code.
  template <int N, class OffsetOf, class JoinWith>
  __device__ __forceinline__ void finish(float (&values)[N], int first, OffsetOf offset_of,
                                         JoinWith join_with) const {
    const auto reader = [&](const float* vector, float absent) {
      const int origin = opaque(first), count = vector ? filters - origin : 0;
      return [=](int i) { return offset_of(i) < count ? (vector + origin)[offset_of(i)] : absent; };
    };
#pragma unroll 1
    for (int step = begin_step; step < end_step; ++step) {
      if (step == 1 && join != Residual::kNone) join_with();
      activate(activations[step], values, reader(slopes[step], 0));
    }
    if (scale || shift) {
      const auto scale_of = reader(scale, 1), shift_of = reader(shift, 0);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = values[i] * scale_of(i) + shift_of(i);
    }
  }

  // Adds or multiplies in the residuals, which come in runs of neighbouring values.
  template <class T, int kRun, int kRuns>
  __device__ __forceinline__ void combine(float (&values)[kRuns * kRun],
                                          Vector<T, kRun> (&z)[kRuns]) const {
    const auto apply = [&](auto operation) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        Vector<T, kRun> vector = z[run];
        if constexpr (Vector<T, kRun>::kPaired) {
#pragma unroll
          for (uint32_t& word : vector.words) word = opaque(word);
        }
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          values[run * kRun + i] = operation(values[run * kRun + i], vector[i]);
      }
    };
    if (join == Residual::kAdd)
      apply([](float value, float other) { return value + other; });
    else
      apply([](float value, float other) { return value * other; });
  }
};

}  // namespace onnxfuse
