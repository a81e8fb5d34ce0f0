#pragma once

#include <cstdint>

#include "core/portable.hpp"

namespace onnxfuse {

// Where TMA puts byte `offset` of a 1024-byte-aligned tile whose rows are `row_bytes` long.
// The same 16 bytes of any eight neighbouring rows are then in different banks.
ONNXFUSE_PORTABLE uint32_t swizzled(uint32_t offset, int row_bytes) {
  return offset ^ (offset >> 3 & (row_bytes - 16));
}

}  // namespace onnxfuse
