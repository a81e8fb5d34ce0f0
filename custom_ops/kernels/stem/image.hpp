// The first layer of an image network, with the max pool that may follow it.
//
// A warp walks down a strip of 16 output columns. It reads each input row once, in the user's own
// layout and type, straight into the registers that are multiplied, and keeps it there for all
// the outputs that it feeds. Only the weights lie in shared memory.
#pragma once

#include <vector_types.h>

#include "core/data_type.hpp"
#include "core/family.hpp"
#include "kernels/stem/image_params.hpp"
#include "plan/forward.hpp"

namespace onnxfuse::image {

inline constexpr int kThreads = 128;

struct Variant {
  Family family;  // whose instructions it uses
  DataType type;
  int height, stride, slots, columns;
  bool pools;
  bool converts;  // it takes a scale, shift and clamp on the input, and bytes at either end
  int blocks_per_sm;
  void (*function)(Params);
  int strip = 0;  // the output columns of a block in sm90/pooled.cuh, whose items are a block's
};

struct Schedule {
  Params params;  // without buffers
  dim3 grid;
  int turns;
  int parts;  // of a norm's statistics, for each sample and filter
  size_t workspace_bytes;
};

void add_variant(KernelTable& table, const Variant& variant);

// Microseconds.
double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing);

}  // namespace onnxfuse::image
