// How the mobile block's kernel divides one problem: tiles, slices, shared memory and blocks.
#pragma once

#include "kernels/depthwise/mobile/params.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse::mobile {

struct Variant : Instance {
  int warps;  // the most in a block
  int split;  // the blocks of a cluster
};

struct Schedule {
  Params params;  // without buffers
  int blocks, warps, shared_bytes;
  int resident;  // the blocks that a multiprocessor can hold
};

// The depthwise convolution.
inline const Step& filter_of(const Block& block) { return block.steps.end()[-2]; }

// Microseconds.
double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing);

}  // namespace onnxfuse::mobile
