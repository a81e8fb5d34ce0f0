// A Grid as a kernel's parameter. bytes.cuh applies it.
#pragma once

#include "core/grid.hpp"

namespace onnxfuse {

struct ByteGrid {
  static constexpr float kRounder = 0x1.8p23f;  // adding it leaves no fraction
  float scale, reciprocal, zero, lifted_zero;

  ByteGrid() = default;
  explicit ByteGrid(const Grid& grid)
      : scale(grid.scale),
        reciprocal(1 / grid.scale),
        zero(float(grid.zero)),
        lifted_zero(0x1p23f + zero) {}
};

}  // namespace onnxfuse
