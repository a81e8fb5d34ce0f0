// How the bytes of a quantized tensor stand for numbers.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/portable.hpp"

namespace onnxfuse {

// A byte stands for (byte - zero) * scale.
struct Grid {
  float scale = 1;
  int zero = 0;
  bool operator==(const Grid&) const = default;

  ONNXFUSE_PORTABLE float value_of(uint8_t byte) const { return float(byte - zero) * scale; }

  // Rounds half to even, and saturates. NaN gives 0.
  ONNXFUSE_PORTABLE uint8_t byte_for(float value) const {
    return uint8_t(fminf(fmaxf(rintf(value * (1 / scale)) + float(zero), 0), 255));
  }

  bool is_valid() const { return std::isnormal(scale) && scale > 0 && zero >= 0 && zero <= 255; }
};

}  // namespace onnxfuse
