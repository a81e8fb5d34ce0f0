// The epilogue of every tuned convolution kernel, on a handful of values at a time.
#pragma once

#include "kernels/device/vector.cuh"
#include "kernels/epilogue/common.cuh"

namespace onnxfuse {

// Hides a value's origin from the optimizer, which would otherwise hoist the arithmetic of rare
// branches out of the loops around them and spill the sums to make room for it.
template <class Word> __device__ __forceinline__ Word opaque(Word value) {
  asm volatile("" : "+r"(reinterpret_cast<uint32_t&>(value)));
  return value;
}

template <class T>
__device__ __forceinline__ T* output_at(const OutputStage& out, int pixel, int filter) {
  return static_cast<T*>(out.output) + int64_t(pixel) * out.output_pitch + filter;
}

// Where a shuffle stores a pixel's first filter, and the way from there to any other.
template <class T> __device__ __forceinline__ T* shuffled_pixel(const OutputStage& out, int pixel) {
  pixel = opaque(pixel);
  int64_t offset = 0;
#pragma unroll
  for (int i = 2; i >= 0; --i)
    offset += int64_t(out.extents[i].peel(pixel)) * out.shuffle.pixel_strides[i];
  return static_cast<T*>(out.output) + offset + pixel * out.shuffle.sample_stride;
}

__device__ __forceinline__ int shuffled_offset(const OutputStage& out, int filter) {
  int offset = out.shuffle.channels.peel(filter);
  offset += out.shuffle.width.peel(filter) * out.shuffle.filter_strides[2];
  offset += out.shuffle.height.peel(filter) * out.shuffle.filter_strides[1];
  return offset + filter * out.shuffle.filter_strides[0];
}

__device__ __forceinline__ float bias_of(const OutputStage& out, int filter) {
  return out.bias && filter < out.filters ? out.bias[filter] : 0.f;
}

__device__ __forceinline__ int64_t residual_offset(const OutputStage& out, int pixel) {
  int64_t offset = int64_t(pixel) * out.residual_pitch;
  if (out.broadcast) {
    offset = out.extents[2].peel(pixel) * out.residual_strides[3];
    offset += out.extents[1].peel(pixel) * out.residual_strides[2];
    offset += out.extents[0].peel(pixel) * out.residual_strides[1];
    offset += pixel * out.residual_strides[0];
  }
  return offset;
}

// The residual of N neighbouring filters of one pixel, of which `count` exist. `aligned` says
// that all exist and can be one access.
template <class T, int N>
__device__ __forceinline__ Vector<T, N> load_residual(const OutputStage& out, int pixel, int filter,
                                                      bool aligned = true, int count = N) {
  pixel = opaque(pixel), filter = opaque(filter);
  const T* row = static_cast<const T*>(out.residual) + residual_offset(out, pixel);
  const int step = out.broadcast & kChannelAxis ? 0 : 1;
  if (aligned && step) return Vector<T, N>::load(row + filter);
  float values[N];
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = i < count ? float(row[(filter + i) * step]) : 0.f;
  return Vector<T, N>::from_floats(values);
}

// Turns biased sums into results. Value i belongs to the filter `first + offset_of(i)`, which may
// lie past the last. `join_with()` must pass the values and their residuals to combine().
// The steps share one copy of the activations' code, and only a kernel that declares Snake pays
// for compiling that.
template <bool kSnakes = false, int N, class OffsetOf, class JoinWith>
__device__ __forceinline__ void finish(const OutputStage& out, float (&values)[N], int first,
                                       OffsetOf offset_of, JoinWith join_with) {
  const auto reader = [&](const float* vector, float absent) {
    const int origin = opaque(first), count = vector ? out.filters - origin : 0;
    return [=](int i) { return offset_of(i) < count ? (vector + origin)[offset_of(i)] : absent; };
  };
#pragma unroll 1
  for (int step = out.begin_step; step < out.end_step; ++step) {
    if (step == 1 && out.join != Residual::kNone) join_with();
    const auto slope_of = reader(out.slopes[step], 0);
    activate(out.activations[step], values, slope_of);
    if (kSnakes && out.activations[step].is_snake()) {
      const auto frequency_of = reader(out.frequencies[step], 0);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = snake(values[i], slope_of(i), frequency_of(i));
    }
  }
  if (out.scale || out.shift) {
    const auto scale_of = reader(out.scale, 1), shift_of = reader(out.shift, 0);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = values[i] * scale_of(i) + shift_of(i);
  }
}

// Adds or multiplies in the residuals, which come in runs of neighbouring values.
template <class T, int kRun, int kRuns>
__device__ __forceinline__ void combine(const OutputStage& out, float (&values)[kRuns * kRun],
                                        Vector<T, kRun> (&z)[kRuns]) {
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
  if (out.join == Residual::kAdd)
    apply([](float value, float other) { return value + other; });
  else
    apply([](float value, float other) { return value * other; });
}

// Calls `common()` where the common epilogue can take the place of the general one, and otherwise
// `general()`. It adds only a residual that the kernel has prefetched, in the output's shape.
template <bool kPrefetches = false, Repertoire kKnows = knows::kAll, class Common, class General>
__device__ __forceinline__ void choose_epilogue(const OutputStage& out, Common common,
                                                General general) {
  if (!(kKnows & knows::kRare) ||
      (out.common.applies && !(kPrefetches ? out.broadcast : out.common.adds)))
    common();
  else
    general();
}

// The functions below take a run of kRun neighbouring filters, from `filter` on, of each of a few
// pixels. `each_pixel(visit)` calls visit(i, pixel) for each run i whose output pixel exists.

// finish(), with the residuals from global memory.
template <class T, int kRun, int N, class EachPixel>
__device__ __forceinline__ void finish_runs(const OutputStage& out, float (&values)[N], int filter,
                                            EachPixel each_pixel) {
  finish(
      out, values, filter, [](int i) { return i % kRun; },
      [&] {
        Vector<T, kRun> z[N / kRun] = {};
        each_pixel([&](int i, int pixel) { z[i] = load_residual<T, kRun>(out, pixel, filter); });
        combine(out, values, z);
      });
}

// Applies the general epilogue, or with kCommon the common one, and stores the results.
template <class T, int kRun, bool kCommon = false, int N, class EachPixel>
__device__ __forceinline__ void store_runs(const OutputStage& out, float (&values)[N], int filter,
                                           EachPixel each_pixel) {
  Vector<T, kRun> results[N / kRun];
  if constexpr (kCommon) {
    uint32_t words[N * sizeof(T) / 4];
    common::finish<T>(out.common, values, words);
    memcpy(results, words, sizeof(words));
  } else {
    finish_runs<T, kRun>(out, values, filter, each_pixel);
#pragma unroll
    for (int i = 0; i < N / kRun; ++i) results[i] = Vector<T, kRun>::from_floats(values + i * kRun);
  }
  each_pixel([&](int i, int pixel) { results[i].store(output_at<T>(out, pixel, filter)); });
}

}  // namespace onnxfuse
