#pragma once

#include "core/portable.hpp"

namespace onnxfuse {

// A position in a ring of buffers. The phase flips on each lap.
struct RingPosition {
  int stage = 0, phase = 0;

  ONNXFUSE_PORTABLE void advance(int stages) {
    if (++stage == stages) stage = 0, phase ^= 1;
  }

  ONNXFUSE_PORTABLE void skip(const RingPosition& distance, int stages) {
    stage += distance.stage, phase ^= distance.phase;
    if (stage >= stages) stage -= stages, phase ^= 1;
  }
};

}  // namespace onnxfuse
