// LayerNorm. A few neighbouring lanes hold a row in their registers, so memory is read once and the
// variance still comes from centred values. No thread leaves early: the sums need whole warps.
#include "kernels/device/vector.cuh"
#include "kernels/memory/elementwise.cuh"
#include "ops/layer_norm.hpp"

namespace onnxfuse {
namespace layer_norming {

using namespace elementwise;

constexpr int kWarpShift = 5, kWarp = 1 << kWarpShift;
// Small blocks fit the register file closely.
constexpr int kThreads = 128;

template <class T> struct Arguments {
  const T* x;
  T* y;
  const float *scale, *bias;
  unsigned rows, groups;  // a thread's rows are group, group + groups, and so on
  unsigned channels, counted;
  int lane_shift;        // a row has 1 << lane_shift lanes
  float epsilon, share;  // the last is 1 / counted
  bool constant_vectors;
};

// Every lane of the row gets the same bits.
__device__ __forceinline__ float sum_over_lanes(float value, int lanes) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const float other = __shfl_xor_sync(~0u, value, step);
    if (step < lanes) value += other;
  }
  return value;
}

// A lane holds kVectors 16-byte vectors of each of kRows rows. With several rows it also keeps
// their scale and bias, which it then loads while the kernel ahead still runs.
template <class T, int kVectors, int kRows, int kBlocks, bool kPadded = false>
__global__ void __launch_bounds__(kThreads, kBlocks)
    layer_norm_kernel(const __grid_constant__ Arguments<T> a) {
  if constexpr (!kHasType<T>) return absent();
  constexpr int V = 16 / sizeof(T);
  constexpr bool kKeepsVectors = kRows > 1;
  using Floats = Vector<float, V>;
  release_next_kernel();
  const int lanes = 1 << a.lane_shift;
  const unsigned group = item_index() >> a.lane_shift, lane = threadIdx.x & (lanes - 1);
  const auto channel = [&](int v) { return (lane + v * lanes) * V; };
  const auto in_row = [&](int v) { return channel(v) < a.channels; };
  const auto counts = [&](int v, int i) { return !kPadded || channel(v) + i < a.counted; };
  const auto exists = [&](int r) { return group < a.groups && group + r * a.groups < a.rows; };
  const auto offset = [&](int r, int v) {
    return (group + r * a.groups) * a.channels + channel(v);
  };

  Floats scale[kVectors] = {}, bias[kVectors] = {};
  const auto load_vectors = [&](int v) {
    if (in_row(v)) scale[v] = Floats::load(a.scale + channel(v));
    if (in_row(v) && a.bias) bias[v] = Floats::load(a.bias + channel(v));
  };
  if constexpr (kKeepsVectors) {
    if (!a.constant_vectors) wait_for_inputs();
#pragma unroll
    for (int v = 0; v < kVectors; ++v) load_vectors(v);
  }
  wait_knowing(group);

  Vector<T, V> x[kRows][kVectors] = {};
#pragma unroll
  for (int r = 0; r < kRows; ++r)
#pragma unroll
    for (int v = 0; v < kVectors; ++v)
      if (exists(r) && in_row(v)) x[r][v] = Vector<T, V>::load(a.x + offset(r, v));

#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (kVectors > 2 && r > 0 && a.groups == a.rows) break;
    float values[kVectors][V], sum = 0, squares = 0;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      float part = 0;
#pragma unroll
      for (int i = 0; i < V; ++i) {
        values[v][i] = x[r][v][i];
        if (counts(v, i)) part += values[v][i];
      }
      sum += part;
    }
    // A division, without the branch that would keep the rows' instructions apart.
    sum = sum_over_lanes(sum, lanes);
    const float rough = sum * a.share;
    const float mean = fmaf(fmaf(-rough, float(a.counted), sum), a.share, rough);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      float part = 0;
#pragma unroll
      for (int i = 0; i < V; ++i) {
        values[v][i] -= mean;
        if (counts(v, i)) part += values[v][i] * values[v][i];
      }
      if (in_row(v)) squares += part;
    }
    const float factor = rsqrtf(sum_over_lanes(squares, lanes) * a.share + a.epsilon);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if constexpr (!kKeepsVectors) load_vectors(v);
#pragma unroll
      for (int i = 0; i < V; ++i) values[v][i] = values[v][i] * factor * scale[v][i] + bias[v][i];
      if (exists(r) && in_row(v)) Vector<T, V>::from_floats(values[v]).store(a.y + offset(r, v));
    }
  }
}

// Any length and alignment. A warp reads its row three times, an element to a lane.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    general_layer_norm_kernel(const __grid_constant__ Arguments<T> a) {
  if constexpr (!kHasType<T>) return absent();
  release_next_kernel();
  const unsigned row = blockIdx.x * (kThreads / kWarp) + threadIdx.x / kWarp;
  if (row >= a.rows) return;  // with its whole warp
  const T* x = a.x + row * a.channels;
  T* y = a.y + row * a.channels;
  const auto for_channels = [&](unsigned end, auto visit) {
#pragma unroll 4
    for (unsigned c = threadIdx.x % kWarp; c < end; c += kWarp) visit(c);
  };
  wait_for_inputs();

  float sum = 0, squares = 0;
  for_channels(a.counted, [&](unsigned c) { sum += float(x[c]); });
  const float mean = sum_over_lanes(sum, kWarp) / float(a.counted);
  for_channels(a.counted,
               [&](unsigned c) { squares += (float(x[c]) - mean) * (float(x[c]) - mean); });
  const float factor = rsqrtf(sum_over_lanes(squares, kWarp) / float(a.counted) + a.epsilon);
  for_channels(a.channels, [&](unsigned c) {
    y[c] = T((float(x[c]) - mean) * factor * a.scale[c] + (a.bias ? a.bias[c] : 0));
  });
}

template <class T>
const char* launch_layer_norm(const LayerNorm& norm, const Device& device, cudaStream_t stream) {
  Arguments<T> a{.x = static_cast<const T*>(norm.input),
                 .y = static_cast<T*>(norm.output),
                 .scale = norm.scale,
                 .bias = norm.bias,
                 .rows = unsigned(norm.rows),
                 .groups = unsigned(norm.rows),
                 .channels = unsigned(norm.channels),
                 .counted = unsigned(norm.counted),
                 .lane_shift = kWarpShift,
                 .epsilon = norm.epsilon,
                 .share = 1.f / float(norm.counted),
                 .constant_vectors = norm.constant_vectors};
  const auto run = [&](void (*kernel)(Arguments<T>), const char* name) {
    const int64_t blocks = ceil_div<int64_t>(int64_t{a.groups} << a.lane_shift, kThreads);
    launch(kernel, {dim3(unsigned(blocks)), dim3(kThreads)}, device, stream, a);
    return name;
  };
  const int64_t bytes = norm.channels * size_of(norm.type), vectors = bytes / 16;
  const bool padded = norm.counted < norm.channels;
  if (access_bytes(bytes, {a.x, a.y, a.scale, a.bias}) < 16 || vectors > (padded ? 3 : 8) * kWarp)
    return run(general_layer_norm_kernel<T>, "layer_norm_general");
  if (vectors > 4 * kWarp) return run(layer_norm_kernel<T, 8, 1, 3>, "layer_norm_8");

  // The fewest lanes that hold the row, but two, which between them read whole 32-byte sectors.
  a.lane_shift = 1;
  while (vectors > (padded ? 3 : 4) << a.lane_shift) ++a.lane_shift;
  // A short row that fills them takes twice the lanes, which have half the scale and bias to hold.
  const bool full = vectors > 3 << a.lane_shift,
             narrow = vectors <= 4 || (full && vectors <= kWarp);
  a.lane_shift += narrow && full;
  // A second row, once the first ones alone would take more threads than can be resident.
  if (is_large(2 * norm.rows << a.lane_shift, device)) a.groups = ceil_div<unsigned>(a.rows, 2);
  if (padded) return run(layer_norm_kernel<T, 3, 2, 4, true>, "layer_norm_padded");
  if (narrow) return run(layer_norm_kernel<T, 2, 2, 6>, "layer_norm_2");
  if (full) return run(layer_norm_kernel<T, 4, 2, 3>, "layer_norm_4");
  return run(layer_norm_kernel<T, 3, 2, 4>, "layer_norm_3");
}

}  // namespace layer_norming

const char* run_on_gpu(const LayerNorm& norm, const Device& device, cudaStream_t stream) {
  using namespace layer_norming;
  require_countable(norm.rows * norm.channels);
  return with_type(norm.type, [&](auto element) {
    return launch_layer_norm<decltype(element)>(norm, device, stream);
  });
}

}  // namespace onnxfuse
