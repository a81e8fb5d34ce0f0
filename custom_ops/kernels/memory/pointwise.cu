// Pointwise. A thread takes one vector of channels in kPixels pixels.
#include <utility>

#include "kernels/device/vector.cuh"
#include "kernels/memory/strips.cuh"
#include "ops/pointwise.hpp"

namespace onnxfuse {
namespace mapping {

using namespace elementwise;

constexpr int kPixelAxes = kMaxRank - 1;

// A run of neighbouring axes on which X and Z each advance evenly.
struct MergedAxis {
  Divisor size;
  int x_stride = 0, z_stride = 0;
};

// The activations, in the order in which they run.
enum StageIndex { kOfZ, kFirst, kSecond };

struct Stage {
  Activation activation;
  ChannelValues slope, frequency;
};

template <class T> struct Arguments {
  const T *x, *z;
  T* y;
  ChannelValues multiplier, bias, scale, shift;
  Stage stages[kSecond + 1];
  int last_stage;
  Residual residual;
  const T* gate;
  const float* norm;
  int gate_pitch, x_channels, y_pitch;
  Strips strips;
  bool x_shared, z_shared;  // one channel serves all
  int rank;
  MergedAxis axes[kPixelAxes];  // innermost first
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
// all of a thread's loads are in flight together. kActivatesZ allows a residual activation.
template <class T, int V, int kPixels, bool kSpreads, bool kActivatesZ = kSpreads>
__global__ void __launch_bounds__(kMaxThreads, 3)
    pointwise_kernel(const __grid_constant__ Arguments<T> a) {
  if constexpr (!kHasType<T>) return absent();
  release_next_kernel();
  if (!a.strips.has_work()) return;
  const Strips::Place place = a.strips.place();
  const int channel = place.vector * V, x_channel = a.x_shared ? 0 : channel;
  const auto pixel = [&](int p) {
    return place.sample * a.strips.area() + a.strips.pixel(place, p);
  };
  int x_at[kPixels], z_at[kPixels];
#pragma unroll
  for (int p = 0; p < kPixels; ++p) {
    int rest = pixel(p);
    x_at[p] = x_channel;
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
  const int sample_at = place.sample * a.gate_pitch;
  const float* norm = a.norm + 2 * int64_t{sample_at};
  const ChannelValues first_factors = a.norm ? ChannelValues{norm, a.x_shared} : a.multiplier;
  const ChannelValues first_terms =
      a.norm ? ChannelValues{norm + a.x_channels, a.x_shared} : a.bias;
  wait_for_inputs();

  Vector<float, V> factors, terms;
  const auto load_pair = [&](const ChannelValues& first, const ChannelValues& second) {
    factors = load_channels<V, kSpreads>(first, channel, 1);
    terms = load_channels<V, kSpreads>(second, channel, kNoShift);
  };
  load_pair(first_factors, first_terms);
  Vector<T, V> x[kPixels], z[kPixels] = {}, gate = {};
  if (a.gate) gate = load_or_spread<T, V>(a.gate + sample_at + x_channel, kSpreads && a.x_shared);
#pragma unroll
  for (int p = 0; p < kPixels; ++p) {
    if (a.z) z[p] = load_or_spread<T, V>(a.z + z_at[p], kSpreads && a.z_shared);
    x[p] = load_or_spread<T, V>(a.x + x_at[p], kSpreads && a.x_shared);
  }

  constexpr int kValues = kPixels * V;
  float values[kValues];
  const auto update = [&](auto function) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = function(values[i], i / V, i % V);
  };
  const auto affine = [&](float value, int, int i) { return fmaf(value, factors[i], terms[i]); };
  update([&](float, int p, int i) { return x[p][i]; });
  if (a.norm) update(affine), load_pair(a.multiplier, a.bias);
  if (a.gate) update([&](float value, int, int i) { return value * gate[i]; });
  if (a.multiplier.values || a.bias.values) update(affine);

  // The stages share one copy of the activations' code. For its own stage, Z changes places with X.
  float others[kValues];
  const auto other = [&](int p, int i) { return kActivatesZ ? others[p * V + i] : z[p][i]; };
  const auto exchange = [&] {
    update([&](float value, int p, int i) { return std::exchange(others[p * V + i], value); });
  };
  if constexpr (kActivatesZ) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) others[i] = z[i / V][i % V];
    exchange();
  }
#pragma unroll 1
  for (int index = kActivatesZ ? kOfZ : kFirst;; ++index) {
    const auto& [activation, slope, frequency] = a.stages[index];
    if (activation.has_slope()) load_pair(slope, frequency);
    if (activation.is_snake())
      update([&](float value, int, int i) { return snake(value, factors[i], terms[i]); });
    else
      activate(activation, values, [&](int i) { return factors[i % V]; });
    if (kActivatesZ && index == kOfZ) exchange();
    if (index == kFirst && a.residual == Residual::kAdd)
      update([&](float value, int p, int i) { return value + other(p, i); });
    if (index == kFirst && a.residual == Residual::kMul)
      update([&](float value, int p, int i) { return value * other(p, i); });
    if (index == a.last_stage) break;
  }
  if (a.scale.values || a.shift.values) load_pair(a.scale, a.shift), update(affine);
#pragma unroll
  for (int p = 0; p < kPixels; ++p)
    if (a.strips.exists(place, p))
      Vector<T, V>::from_floats(values + p * V).store(a.y + (pixel(p) * a.y_pitch + channel));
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
void launch_pointwise(const Pointwise& step, const Device& device, cudaStream_t stream) {
  Arguments<T> a{.x = static_cast<const T*>(step.input),
                 .z = static_cast<const T*>(step.residual),
                 .y = static_cast<T*>(step.output),
                 .multiplier = step.multiplier,
                 .bias = step.bias,
                 .scale = step.scale,
                 .shift = step.shift,
                 .stages = {{step.residual_activation},
                            {step.epilogue.first, step.slope, step.frequency},
                            {step.epilogue.second, step.slope2, step.frequency2}},
                 .last_stage = step.epilogue.second == Activation{} ? kFirst : kSecond,
                 .residual = step.epilogue.residual,
                 .gate = static_cast<const T*>(step.gate),
                 .norm = step.norm,
                 .gate_pitch = int(step.gate_pitch()),
                 .x_channels = int(step.input_shape.channels()),
                 .y_pitch = int(step.output_pitch())};
  merge_axes(step, a);
  const int64_t channels = step.output_shape.channels(), vectors = channels / V;
  const int64_t pixels = step.output_shape.elements() / channels;
  // Samples need to be told apart only for their own operands.
  const int64_t samples = a.gate || a.norm ? step.output_shape[0] : 1;
  const auto run = [&](void (*kernel)(Arguments<T>), int pixels_each) {
    a.strips = Strips(samples, pixels / samples, vectors, pixels_each);
    launch(kernel, a.strips.shape(device), device, stream, a);
  };
  if constexpr (sizeof(T) * V < 16) {
    run(pointwise_kernel<T, V, 4, true>, 4);
  } else {
    // A per-channel vector has one value only where X has one channel.
    if (a.x_shared || a.z_shared) return run(pointwise_kernel<T, V, 2, true>, 2);
    if (step.residual_activation != Activation{})
      return run(pointwise_kernel<T, V, 2, false, true>, 2);
    if (is_large(pixels * vectors, device) && pixels > 2 * samples)
      return run(pointwise_kernel<T, V, 4, false>, 4);
    run(pointwise_kernel<T, V, 1, false>, 1);
  }
}

}  // namespace mapping

const char* run_on_gpu(const Pointwise& step, const Device& device, cudaStream_t stream) {
  using namespace mapping;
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
  if (access_bytes(0, {step.multiplier.values, step.bias.values, step.scale.values,
                       step.shift.values, step.norm, step.slope.values, step.slope2.values,
                       step.frequency.values, step.frequency2.values}) < 16)
    bytes = element;
  // A gate goes with whole vectors of every operand, or with single elements.
  const bool spreads = step.input_shape.channels() != step.residual_shape.channels();
  if (step.gate && (bytes < 16 || spreads)) bytes = element;
  with_vector(step.type, bytes, [&]<class T, int V>(T, Constant<V>) {
    launch_pointwise<T, V>(step, device, stream);
  });
  return !step.gate ? "pointwise" : bytes == 16 ? "pointwise_gated" : "pointwise_gated_scalar";
}

}  // namespace onnxfuse
