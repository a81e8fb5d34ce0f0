// Every activation, written once for the CPU and the GPU. NaN and infinity behave as in ONNX.
#pragma once

#include <cmath>
#include <string_view>

#include "core/portable.hpp"

namespace onnxfuse {

enum class ActivationKind : int {
  kIdentity,
  kRelu,
  kLeakyRelu,
  kPRelu,
  kClip,
  kSigmoid,
  kTanh,
  kHardSigmoid,
  kHardSwish,
  kGatedHardSigmoid,
  kSilu,
  kGelu,
  kGeluTanh,
  kMish,
  kElu,
  kSnake,
};

struct ActivationInfo {
  std::string_view name;
  int parameters;
};

// Indexed by ActivationKind.
inline constexpr ActivationInfo kActivations[] = {
    {"Identity", 0}, {"Relu", 0}, {"LeakyRelu", 1},   {"PRelu", 0},     {"Clip", 2},
    {"Sigmoid", 0},  {"Tanh", 0}, {"HardSigmoid", 2}, {"HardSwish", 0}, {"GatedHardSigmoid", 2},
    {"Silu", 0},     {"Gelu", 0}, {"GeluTanh", 0},    {"Mish", 0},      {"Elu", 1},
    {"Snake", 0},
};

struct Activation {
  ActivationKind kind = ActivationKind::kIdentity;
  float alpha = 0, beta = 0;  // the first and second parameter
  bool operator==(const Activation&) const = default;
  // It only holds values within bounds, which may be infinite.
  ONNXFUSE_PORTABLE bool is_clamp() const {
    return kind == ActivationKind::kIdentity || kind == ActivationKind::kRelu ||
           kind == ActivationKind::kClip;
  }
  // Snake has a frequency for each channel. It and PRelu have a slope for each.
  ONNXFUSE_PORTABLE bool is_snake() const { return kind == ActivationKind::kSnake; }
  ONNXFUSE_PORTABLE bool has_slope() const { return kind == ActivationKind::kPRelu || is_snake(); }
};

// Unlike fmaxf and fminf, these return NaN when either operand is NaN.
ONNXFUSE_PORTABLE float max_keeping_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

ONNXFUSE_PORTABLE float min_keeping_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || a != a ? a : b;
#endif
}

// The bounds of an activation that is_clamp().
struct Clamp {
  float low = -INFINITY, high = INFINITY;

  Clamp() = default;
  Clamp(float lowest, float highest) : low(lowest), high(highest) {}
  explicit Clamp(const Activation& activation) {
    if (activation.kind == ActivationKind::kRelu) low = 0;
    if (activation.kind == ActivationKind::kClip) low = activation.alpha, high = activation.beta;
  }

  bool operator==(const Clamp&) const = default;
  ONNXFUSE_PORTABLE float operator()(float x) const {
    return min_keeping_nan(max_keeping_nan(x, low), high);
  }
  // This one and then the other, as one.
  Clamp then(const Clamp& other) const { return {other(low), other(high)}; }
  ONNXFUSE_PORTABLE bool is_relu() const { return low == 0 && high == INFINITY; }
};

namespace detail {

// On the GPU these two are one special-function instruction each, good to a few float32 ulps.
ONNXFUSE_PORTABLE float exponential(float x) {
#ifdef __CUDA_ARCH__
  x *= 1.4426950409f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return std::exp(x);
#endif
}

ONNXFUSE_PORTABLE float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

ONNXFUSE_PORTABLE float sigmoid(float x) { return reciprocal(1 + exponential(-x)); }

ONNXFUSE_PORTABLE float clip(float x, float low, float high) {
  return min_keeping_nan(max_keeping_nan(x, low), high);
}

// Only for a factor of x itself, which carries the NaN that this drops.
ONNXFUSE_PORTABLE float saturate(float x) {
#ifdef __CUDA_ARCH__
  return __saturatef(x);
#else
  return clip(x, 0, 1);
#endif
}

ONNXFUSE_PORTABLE float hard_swish(float x) { return x * saturate(x * (1.f / 6) + 0.5f); }

// (1 + erf(x / sqrt(2))) / 2. On the GPU this is formula 26.2.17 of Abramowitz and Stegun, which is
// within 7.5e-8 at half the cost of erff.
ONNXFUSE_PORTABLE float normal_distribution(float x) {
#ifdef __CUDA_ARCH__
  const float t = reciprocal(1 + 0.2316419f * fabsf(x));
  const float series =
      0.319381530f +
      t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
  const float tail = 0.3989422804f * t * series * exponential(-0.5f * x * x);
  return x < 0 ? tail : 1 - tail;
#else
  return 0.5f * (1 + std::erf(x * 0.7071067812f));
#endif
}

// tanh(log(1 + e)) = n / (n + 2) with n = e * (e + 2). It is 1 in float32 from x = 20 on.
ONNXFUSE_PORTABLE float tanh_softplus(float x) {
  const float e = exponential(fminf(x, 20.f)), n = e * (e + 2);
  return n * reciprocal(n + 2);
}

// The hardware's sine is accurate only near 0, so whole periods come off first, in two parts.
ONNXFUSE_PORTABLE float sine_squared(float x) {
#ifdef __CUDA_ARCH__
  const float periods = rintf(x * 0.3183098862f);
  const float sine = __sinf(fmaf(periods, 8.742277657e-8f, fmaf(periods, -3.141592741f, x)));
#else
  const float sine = std::sin(x);
#endif
  return sine * sine;
}

template <int N, class Function> ONNXFUSE_PORTABLE void map(float (&values)[N], Function function) {
  ONNXFUSE_UNROLL
  for (int i = 0; i < N; ++i) values[i] = function(values[i]);
}

}  // namespace detail

ONNXFUSE_PORTABLE float snake(float x, float slope, float frequency) {
  return x + slope * detail::sine_squared(frequency * x);
}

// Applies any activation but Snake to N values behind one branch. `slope(i)` is read only for
// PRelu.
template <int N, class Slope>
ONNXFUSE_PORTABLE void activate(const Activation& activation, float (&values)[N], Slope slope) {
  using namespace detail;
  using enum ActivationKind;
  const float alpha = activation.alpha, beta = activation.beta;
  // The two commonest cases come before the jump table.
  if (activation.kind == kIdentity) return;
  if (activation.kind == kRelu) return map(values, [](float x) { return max_keeping_nan(x, 0); });
  switch (activation.kind) {
    case kLeakyRelu:
      return map(values, [=](float x) { return x < 0 ? alpha * x : x; });
    case kPRelu:
      ONNXFUSE_UNROLL
      for (int i = 0; i < N; ++i) values[i] *= values[i] < 0 ? slope(i) : 1.f;
      return;
    case kClip:
      return map(values, [=](float x) { return clip(x, alpha, beta); });
    case kSigmoid:
      return map(values, [](float x) { return sigmoid(x); });
    case kTanh:
      return map(values, [](float x) { return tanhf(x); });
    case kHardSigmoid:
      return map(values, [=](float x) { return clip(alpha * x + beta, 0, 1); });
    case kHardSwish:
      return map(values, [](float x) { return hard_swish(x); });
    case kGatedHardSigmoid:
      return map(values, [=](float x) { return x * clip(alpha * x + beta, 0, 1); });
    case kSilu:
      return map(values, [](float x) { return x * sigmoid(x); });
    case kGelu:
      return map(values, [](float x) { return x * normal_distribution(x); });
    case kGeluTanh:  // (1 + tanh(u)) / 2 = sigmoid(2u)
      return map(values,
                 [](float x) { return x * sigmoid(x * (1.5957691216f + 0.0713548163f * x * x)); });
    case kMish:
      return map(values, [](float x) { return x * tanh_softplus(x); });
    case kElu:
      return map(values, [=](float x) { return x < 0 ? alpha * (exponential(x) - 1) : x; });
    default:
      return;
  }
}

ONNXFUSE_PORTABLE float activate(const Activation& activation, float value, float slope = 0) {
  float values[1] = {value};
  activate(activation, values, [=](int) { return slope; });
  return values[0];
}

// Any activation.
ONNXFUSE_PORTABLE float activate(const Activation& activation, float value, float slope,
                                 float frequency) {
  return activation.is_snake() ? snake(value, slope, frequency)
                               : activate(activation, value, slope);
}

}  // namespace onnxfuse
