// The first layer of an image network, with the max pool that may follow it.
//
// A warp walks down a strip of 16 output columns. It reads each input row once, in the user's own
// layout and type, straight into the registers that wgmma multiplies, and keeps it there for all
// the outputs that it feeds. Only the weights lie in shared memory.
#pragma once

#include <vector_types.h>

#include "core/data_type.hpp"
#include "kernels/stem/image_params.hpp"
#include "plan/forward.hpp"

namespace onnxfuse::sm90_image {

using namespace image;

inline constexpr int kThreads = 128;

// Registers decide this.
constexpr int blocks_per_sm(int size, int height, int columns) {
  return height > 3 ? (size == 4 ? 2 : 3) : columns > 32 ? 4 : 6;
}

struct Variant {
  DataType type;
  int height, stride, slots, columns;
  bool pools;
  int blocks_per_sm;
  void (*function)(Params);
};

struct Schedule {
  Params params;  // without buffers
  dim3 grid;
  int turns;
};

void add_variant(KernelTable& table, const Variant& variant);

// Microseconds.
double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing);

}  // namespace onnxfuse::sm90_image
