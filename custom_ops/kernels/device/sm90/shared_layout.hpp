// How Hopper's tiles and barriers lie in shared memory, for the host and the kernels alike.
#pragma once

#include <cstdint>

#include "core/portable.hpp"
#include "kernels/device/swizzle.hpp"

namespace onnxfuse {

inline constexpr int kBytesPerBarrier = 8;

// The wgmma descriptor of a swizzled K-major tile at shared address 0; add address / 16 to it. The
// swizzle is a function of the address, so a tile may start at any row of a larger one, and its
// runs of eight rows may start any number of rows apart.
ONNXFUSE_PORTABLE constexpr uint64_t tile_descriptor(int row_bytes, int run_pitch = 8) {
  const uint64_t mode = row_bytes == 128 ? 1 : row_bytes == 64 ? 2 : 3;
  return mode << 62 | uint64_t(run_pitch * row_bytes / 16) << 32;
}

}  // namespace onnxfuse
