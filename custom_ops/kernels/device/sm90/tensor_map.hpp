// Descriptors for Hopper's tensor memory accelerator (TMA). Axes are listed innermost first.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <span>

#include "core/data_type.hpp"

namespace onnxfuse {

struct TensorAxis {
  int64_t size;
  int64_t stride;  // in elements
  int box;         // how many one copy moves
  int step = 1;    // from each of those to the next; at most 8, and box * step at most 256
};

// Reads outside the tensor give zeros, and writes there are dropped. float32 is rounded to TF32 on
// the way in. With `swizzled`, the innermost box must be 32, 64 or 128 bytes.
CUtensorMap tiled_map(DataType type, const void* data, std::initializer_list<TensorAxis> axes,
                      bool swizzled = true);

// A copy visits the positions from `lower` to `size - 1 + upper`, `step` apart, on each axis.
struct WalkedAxis {
  int64_t size, lower, upper, step;
};

// Whether the descriptor's bit fields can hold this walk, with filter offsets up to `reach`.
bool fits_im2col(const WalkedAxis& axis, int64_t reach, int rank);

// The outermost axis of a walk.
struct Samples {
  int64_t count, stride;
};

// A swizzled map that copies `box_channels` of `box_pixels` consecutive positions of the walk.
// Pixels are `pitch` elements apart.
CUtensorMap im2col_map(DataType type, const void* data, Samples samples, int64_t channels,
                       int64_t pitch, std::span<const WalkedAxis> axes, int box_channels,
                       int box_pixels);

}  // namespace onnxfuse
