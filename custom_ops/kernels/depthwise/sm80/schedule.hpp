// How the portable depthwise kernels divide one problem: shared memory and blocks.
#pragma once

#include "kernels/depthwise/schedule.hpp"
#include "kernels/depthwise/sm80/excite.hpp"
#include "kernels/depthwise/sm80/params.hpp"

namespace onnxfuse::sm80_excite {

// For a block that ends in a gate, with `tiles` sums to a sample. Nothing if it is too large.
std::optional<Params> schedule(const Block& block, int tiles, const Device& device);
// The workspace holds the sums.
void run(Params params, const Block& block, const Queue& queue);

}  // namespace onnxfuse::sm80_excite

namespace onnxfuse::sm80_depthwise {

struct Variant : Instance {
  int channels;  // the most in one block's slab
};

struct Schedule {
  Params params;  // without buffers
  int blocks, threads, shared_bytes;
  std::optional<sm80_excite::Params> gate;
  size_t workspace_bytes;
};

// Microseconds.
double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing);

}  // namespace onnxfuse::sm80_depthwise
