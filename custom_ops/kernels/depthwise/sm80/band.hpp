// The banded depthwise kernel (../band.hpp) for every GPU. A block is one team, which with cp.async
// loads its next step while it computes this one.
#pragma once

#include "kernels/depthwise/band.hpp"
#include "plan/forward.hpp"

namespace onnxfuse::sm80_band {

using namespace band;

inline constexpr int kThreads = 128;
// Shared memory holds the staging buffer, the biases, and two stages.
inline constexpr int kStagesOffset = kStagingBytes + kChannels / 2 * 16;

struct Params : Strips {
  void* output;
  int output_height, output_width, output_pitch;
  int64_t input_row_bytes, output_row_bytes;
  Divisor box_columns;  // `box_width`
  int stage_bytes;
};

struct Variant : Shape {
  void (*function)(Params);
};

struct Schedule {
  Params params;  // without buffers
  int blocks, shared_bytes;
};

void add_kernels(KernelTable& table);
void add_variant(KernelTable& table, const Variant& variant);

}  // namespace onnxfuse::sm80_band
