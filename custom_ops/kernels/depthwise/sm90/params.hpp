// The parameters of Hopper's tensor-core depthwise kernels.
#pragma once

#include <cuda.h>

#include "core/data_type.hpp"
#include "kernels/depthwise/tiling.hpp"
#include "plan/forward.hpp"

namespace onnxfuse::sm90_depthwise {

using namespace depthwise;

// The 1x1 convolution's input and weights lie in chunks of channels, one after the other.
struct Expand {
  CUtensorMap weights;
  const float* bias;
  CommonEpilogue epilogue;
  int row_bytes, chunks, products;
  int input_chunk_bytes, weight_chunk_bytes;
  int input_chunk_step, weight_chunk_step;  // of a descriptor, from one chunk's end to the next
  int weights_offset, planes_offset, bias_offset;
  Borders borders;
};

// What only TMA's way of loading and storing needs.
struct Maps {
  CUtensorMap input, output;
  Expand expand;
};

struct Params : Maps, Tiling {
  int stage_bytes, copy_bytes, staging_bytes;
  int staging_offset, barriers_offset;
};

struct Instance : Shape {
  Versions<Params> versions;
};

// What registers allow.
constexpr int warpgroups_per_sm(int size) { return size == 3 ? 6 : 4; }

// Adds every variant of one compiled kernel to the table.
void add_variants(KernelTable& table, const Instance& instance);

}  // namespace onnxfuse::sm90_depthwise
