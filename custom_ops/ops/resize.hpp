// Nearest and linear resampling. Positions are worked out in float32 in the order that ONNX
// Runtime's Resize uses, so that a tie between two pixels falls the same way. No product in them
// feeds a sum, so a compiler has nothing to contract, but the divisions must be IEEE's.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/activation.hpp"
#include "core/data_type.hpp"
#include "core/device.hpp"

namespace onnxfuse {

enum class Coordinates { kHalfPixel, kPyTorchHalfPixel, kAsymmetric, kAlignCorners };
enum class Rounding { kPreferFloor, kPreferCeil, kFloor, kCeil };

// Two input positions and their weights.
struct Neighbours {
  int at[2];
  float weight[2];
};

struct ResizeAxis {
  int input = 1, output = 1;
  float scale = 1;

  // Where output position `at` lies on the input, clamped to its ends.
  ONNXFUSE_PORTABLE float source(Coordinates coordinates, int at) const {
    using enum Coordinates;
    float x = float(at);
    if (scale == 1) return x;
    if (output == 1 && coordinates != kHalfPixel) return 0;
    if (coordinates == kAlignCorners)
      x = x * float(input - 1) / float(output - 1);
    else if (coordinates == kAsymmetric)
      x = x / scale;
    else
      x = (x + 0.5f) / scale - 0.5f;
    return fminf(fmaxf(x, 0), float(input - 1));
  }

  ONNXFUSE_PORTABLE int nearest(Coordinates coordinates, Rounding rounding, int at) const {
    using enum Rounding;
    // The division can miss a tie by a rounding, so ONNX Runtime takes this much for one.
    constexpr float kTie = 1e-6f;
    const float x = source(coordinates, at), below = floorf(x), part = x - below;
    const bool up = rounding == kPreferFloor  ? part - 0.5f > kTie
                    : rounding == kPreferCeil ? part - 0.5f >= -kTie
                                              : rounding == kCeil && part > 0;
    return clamp(int(below) + up);
  }

  ONNXFUSE_PORTABLE Neighbours neighbours(Coordinates coordinates, int at) const {
    const float x = source(coordinates, at);
    const int low = clamp(int(x)), high = clamp(low + 1);
    // At the far end both are one pixel; a weight of 0 there would turn an infinity into NaN.
    const float part = low == high ? 0.5f : x - float(low);
    return {{low, high}, {1 - part, part}};
  }

  // Needed even after source(), because float32 rounds positions past 2^24.
  ONNXFUSE_PORTABLE int clamp(int position) const {
    return position < input ? position : input - 1;
  }
};

struct Resize {
  DataType type = DataType::kFloat32;
  bool linear = false;
  Coordinates coordinates = Coordinates::kHalfPixel;
  Rounding rounding = Rounding::kPreferFloor;
  int64_t batch = 1, channels = 1;
  ResizeAxis axes[3];  // depth, height, width
  const void* input = nullptr;
  void* output = nullptr;
  // The rest needs a GPU, and every pixel to start and end on 16 bytes.
  int64_t input_gap = 0, output_gap = 0;  // other channels between one pixel's and the next's
  const void* residual = nullptr;         // of floats; it is added, and the sum is clamped
  int64_t residual_gap = 0;
  Clamp clamp;

  int64_t input_pitch() const { return channels + input_gap; }
  int64_t output_pitch() const { return channels + output_gap; }
  int64_t residual_pitch() const { return channels + residual_gap; }
};

const char* run_on_cpu(const Resize& resize);
const char* run_on_gpu(const Resize& resize, const Device& device, cudaStream_t stream);

}  // namespace onnxfuse
