// Pointwise. A thread takes one vector of channels in kPixels pixels, which lie far apart so that
// each of its loads is contiguous across the warp.
#include "kernels/device/divisor.hpp"
#include "kernels/device/vector.cuh"
#include "kernels/memory/elementwise.cuh"
#include "ops/pointwise.hpp"

namespace onnxfuse {
namespace {

using namespace elementwise;

constexpr int kPixelAxes = kMaxRank - 1;

// A run of neighbouring axes on which X and Z each advance evenly.
struct MergedAxis {
  Divisor size;
  int x_stride = 0, z_stride = 0;
};

template <class T> struct Arguments {
  const T *x, *z;
  T* y;
  ChannelValues multiplier, bias, slope, slope2, scale, shift;
  Epilogue epilogue;
  unsigned items, pixels, groups;  // a thread's pixels are group, group + groups, and so on
  int y_pitch;
  Divisor vectors;
  bool x_shared, z_shared;  // one channel serves all
  int rank;
  MergedAxis axes[kPixelAxes];  // innermost first
  const T* gate;
  Divisor area;  // the pixels in a sample
  int gate_pitch;
};

template <class T, int V> __device__ Vector<T, V> load_or_spread(const T* from, bool shared) {
  if (!shared) return Vector<T, V>::load(from);
  float values[V];
#pragma unroll
  for (int i = 0; i < V; ++i) values[i] = float(*from);
  return Vector<T, V>::from_floats(values);
}

template <int V, bool kSpreads>
__device__ Vector<float, V> load_channels(const ChannelValues& from, int channel, float absent) {
  const bool shared = kSpreads && from.shared;
  Vector<float, V> values;
#pragma unroll
  for (int i = 0; i < V; ++i) values.words[i] = absent;
  if (from.values) values = load_or_spread<float, V>(from.values + (shared ? 0 : channel), shared);
  return values;
}

// Adding -0 changes no value, not even the sign of a zero.
constexpr float kNoShift = -0.f;

// kSpreads allows operands with one channel. Spreading a value waits for its load, so without it
// all of a thread's loads are in flight together.
template <class T, int V, int kPixels, bool kSpreads, bool kGated = false>
__global__ void __launch_bounds__(kMaxThreads, 3)
    pointwise_kernel(const __grid_constant__ Arguments<T> a) {
  release_next_kernel();
  if (item_index() >= a.items) return;
  int group = int(item_index());
  const int channel = a.vectors.peel(group) * V;
  int x_at[kPixels], z_at[kPixels];
#pragma unroll
  for (int p = 0; p < kPixels; ++p) {
    // A pixel past the end reads the last one, and is not stored.
    int rest = int(min(group + p * a.groups, a.pixels - 1));
    x_at[p] = a.x_shared ? 0 : channel;
    z_at[p] = a.z_shared ? 0 : channel;
#pragma unroll
    for (int i = 0; i < kPixelAxes; ++i) {
      const bool outermost = i == a.rank - 1;
      const int at = outermost ? rest : a.axes[i].size.peel(rest);
      x_at[p] += at * a.axes[i].x_stride;
      z_at[p] += at * a.axes[i].z_stride;
      if (outermost) break;
    }
  }
  wait_for_inputs();

  const auto multiplier = load_channels<V, kSpreads>(a.multiplier, channel, 1);
  const auto bias = load_channels<V, kSpreads>(a.bias, channel, kNoShift);
  const auto load_gate = [&](int p) {
    const bool shared = kSpreads && a.x_shared;
    const int sample = a.area.divide(int(min(group + p * a.groups, a.pixels - 1)));
    return load_or_spread<T, V>(a.gate + sample * a.gate_pitch + (shared ? 0 : channel), shared);
  };
  Vector<T, V> x[kPixels], z[kPixels] = {}, gate[kPixels];
#pragma unroll
  for (int p = 0; p < kPixels; ++p) {
    if (a.z) z[p] = load_or_spread<T, V>(a.z + z_at[p], kSpreads && a.z_shared);
    x[p] = load_or_spread<T, V>(a.x + x_at[p], kSpreads && a.x_shared);
    if constexpr (kGated) gate[p] = load_gate(p);
  }

  constexpr int kValues = kPixels * V;
  float values[kValues];
#pragma unroll
  for (int i = 0; i < kValues; ++i) {
    values[i] = x[i / V][i % V];
    if constexpr (kGated) values[i] *= gate[i / V][i % V];
    values[i] = values[i] * multiplier[i % V] + bias[i % V];
  }
  activate(a.epilogue.first, values, [&](int i) { return a.slope.at(channel + i % V, 0); });
  if (a.epilogue.residual == Residual::kAdd) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] += z[i / V][i % V];
  } else if (a.epilogue.residual == Residual::kMul) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] *= z[i / V][i % V];
  }
  activate(a.epilogue.second, values, [&](int i) { return a.slope2.at(channel + i % V, 0); });
  if (a.scale.values || a.shift.values) {
    const auto scale = load_channels<V, kSpreads>(a.scale, channel, 1);
    const auto shift = load_channels<V, kSpreads>(a.shift, channel, kNoShift);
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = values[i] * scale[i % V] + shift[i % V];
  }
#pragma unroll
  for (int p = 0; p < kPixels; ++p)
    if (const unsigned pixel = group + p * a.groups; pixel < a.pixels)
      Vector<T, V>::from_floats(values + p * V).store(a.y + pixel * a.y_pitch + channel);
}

// Equal shapes leave one axis, and a gate of shape [N, 1, 1, C] two.
template <class T> void merge_axes(const Pointwise& step, Arguments<T>& a) {
  const FullShape sizes = step.output_shape.full();
  const FullShape x = broadcast_strides(step.input_shape, step.input_gap),
                  z = broadcast_strides(step.residual_shape, step.residual_gap);
  a.x_shared = x.back() == 0;
  a.z_shared = z.back() == 0;
  int rank = 0;
  for (int axis = kPixelAxes - 1; axis >= 0; --axis) {
    if (sizes[axis] == 1) continue;
    if (rank > 0) {
      MergedAxis& inner = a.axes[rank - 1];
      const int64_t size = inner.size.value();
      if (x[axis] == inner.x_stride * size && z[axis] == inner.z_stride * size) {
        inner.size = Divisor(size * sizes[axis]);
        continue;
      }
    }
    a.axes[rank++] = {Divisor(sizes[axis]), int(x[axis]), int(z[axis])};
  }
  a.rank = rank > 0 ? rank : 1;
}

template <class T, int V>
const char* launch_pointwise(const Pointwise& step, const Device& device, cudaStream_t stream) {
  Arguments<T> a{static_cast<const T*>(step.input),
                 static_cast<const T*>(step.residual),
                 static_cast<T*>(step.output),
                 step.multiplier,
                 step.bias,
                 step.slope,
                 step.slope2,
                 step.scale,
                 step.shift,
                 step.epilogue};
  merge_axes(step, a);
  const int64_t channels = step.output_shape.channels();
  a.y_pitch = int(step.output_pitch());
  a.pixels = unsigned(step.output_shape.elements() / channels);
  a.vectors = Divisor(channels / V);
  a.gate = static_cast<const T*>(step.gate);
  a.area = Divisor(a.pixels / step.output_shape[0]);
  a.gate_pitch = int(step.gate_pitch());
  const char* name = "pointwise";
  constexpr int kSeveral = 4;
  auto* kernel = pointwise_kernel<T, V, kSeveral, true>;
  a.groups = ceil_div<unsigned>(a.pixels, kSeveral);
  if constexpr (V == 1)
    if (a.gate)
      kernel = pointwise_kernel<T, V, kSeveral, true, true>, name = "pointwise_gated_scalar";
  // A per-channel vector has one value only where X has one channel.
  if constexpr (sizeof(T) * V == 16) {
    if (!a.x_shared && !a.z_shared && a.gate) {
      // With three loads for each pixel, two pixels suit every size.
      kernel = pointwise_kernel<T, V, 2, false, true>, name = "pointwise_gated";
      a.groups = ceil_div<unsigned>(a.pixels, 2);
    } else if (!a.x_shared && !a.z_shared) {
      const bool large = is_large(int64_t{a.pixels} * a.vectors.value(), device);
      kernel = large ? pointwise_kernel<T, V, kSeveral, false> : pointwise_kernel<T, V, 1, false>;
      if (!large) a.groups = a.pixels;
    }
  }
  a.items = a.groups * a.vectors.value();
  launch(kernel, cover(a.items, device), device, stream, a);
  return name;
}

}  // namespace

const char* run_on_gpu(const Pointwise& step, const Device& device, cudaStream_t stream) {
  const auto spanned = [](const Shape& shape, int64_t gap) {
    return shape.with_channels(shape.channels() + gap).elements();
  };
  require_countable(spanned(step.output_shape, step.output_gap));
  require_countable(spanned(step.input_shape, step.input_gap));
  require_countable(spanned(step.residual_shape, step.residual_gap));
  const int element = size_of(step.type);
  const int64_t pitches =
      step.output_shape.channels() | step.input_gap | step.residual_gap | step.output_gap;
  int bytes = access_bytes(pitches * element, {step.input, step.residual, step.output, step.gate});
  if (access_bytes(
          0, {step.multiplier.values, step.bias.values, step.scale.values, step.shift.values}) < 16)
    bytes = element;
  // A gate has one kernel for whole vectors of every operand, and one for single elements.
  const bool spreads = step.input_shape.channels() != step.residual_shape.channels();
  if (step.gate && (bytes < 16 || spreads)) bytes = element;
  return with_vector(step.type, bytes, [&](auto value, auto width) {
    return launch_pointwise<decltype(value), decltype(width)::value>(step, device, stream);
  });
}

}  // namespace onnxfuse
